"""Recognises file formats by their extensions. Only a TIFF has to be opened."""

from pathlib import Path

from medloom.io.formats.tiff_pages import is_stack

NIFTI = (".nii.gz", ".nii")
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
PAIR_HEADERS, PAIR_VOXELS = (".hdr", ".hdr.gz"), (".img", ".img.gz")
"""A pair is listed by its header alone. Some scanners also name DICOM files `.img`."""
VOLUMES = (*NIFTI, *NRRD, *METAIMAGE, *PAIR_HEADERS)
SLICER = (".seg.nrrd",)
TIFF = (".tif", ".tiff")
IMAGES = (".png", ".jpg", ".jpeg", *TIFF, ".bmp", ".webp", ".gif")
DICOM = (".dcm", ".dicom", ".ima")
"""Many DICOM files have no extension, and are recognised by their content."""
SCANS = (*VOLUMES, *IMAGES, *DICOM)


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def is_tiff_stack(path: Path) -> bool:
    return has_suffix(path, TIFF) and is_stack(path)


def is_volume(path: Path) -> bool:
    return has_suffix(path, VOLUMES) or is_tiff_stack(path)


def is_2d_image(path: Path) -> bool:
    return has_suffix(path, IMAGES) and not is_tiff_stack(path)


def stem(path: Path) -> str:
    """Returns the file name without its image extension. Other dots are part of the name."""
    name, suffixes = path.name, (*SLICER, *SCANS, *PAIR_VOXELS, ".npy")
    return next((name[: -len(end)] for end in suffixes if name.lower().endswith(end)), name)


def is_hidden_or_temporary(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"
