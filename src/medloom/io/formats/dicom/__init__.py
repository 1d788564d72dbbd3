"""DICOM headers, series, pixels and segmentations. Section numbers refer to DICOM PS3.3."""
