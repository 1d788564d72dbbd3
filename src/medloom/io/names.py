"""Recognises file formats by their extensions."""

from pathlib import Path

NIFTI = (".nii.gz", ".nii")
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
VOLUMES = (*NIFTI, *NRRD, *METAIMAGE)
SLICER = (".seg.nrrd",)
IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
DICOM = (".dcm", ".dicom", ".ima")
"""Many DICOM files have no extension, and are recognised by their content."""
SCANS = (*VOLUMES, *IMAGES, *DICOM)


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def is_volume(path: Path) -> bool:
    return has_suffix(path, VOLUMES)


def is_2d_image(path: Path) -> bool:
    return has_suffix(path, IMAGES)


def stem(path: Path) -> str:
    """Returns the file name without its image extension. Other dots are part of the name."""
    name, suffixes = path.name, (*SLICER, *SCANS, ".npy")
    return next((name[: -len(end)] for end in suffixes if name.lower().endswith(end)), name)


def is_hidden_or_temporary(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"
