"""DICOM: headers, series, pixels and segmentations. Sections are those of the standard's PS3.3."""
