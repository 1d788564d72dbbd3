"""Reads a file of any supported format as a scan: its voxels and its geometry."""

from pathlib import Path

import numpy as np

from medloom.io import names
from medloom.io.files import UnusableFile
from medloom.io.formats import analyze, itk, tiff_stacks
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.formats.images import read_2d_mask
from medloom.io.formats.nifti import Scan, read_nifti
from medloom.io.formats.sat_arrays import is_converted, read_converted
from medloom.io.volume import IMAGE_THICKNESS_MM, Array, Grid, Volume

FORMATS = "NIfTI, Analyze, NRRD, MetaImage, DICOM, PNG, JPEG and TIFF"
_IMAGE_AFFINE = np.diag([1, -1, IMAGE_THICKNESS_MM, 1])


def read_scan(path: Path, channels: int = 1, keep_integers: bool = False) -> Scan:
    """With `keep_integers`, a NIfTI file of integers is not converted to float32."""
    if is_converted(path):
        return read_converted(path)
    if itk.is_itk(path):
        return itk.read_itk(path, channels)
    if analyze.is_pair(path):
        return analyze.read_pair(path, channels, keep_integers)
    if names.is_tiff_stack(path):
        return tiff_stacks.read_stack(path, channels)
    if path.exists() and not names.is_volume(path):
        raise UnusableFile(
            path, f"is not a volume. medloom reads {FORMATS}; export it as one of those."
        )
    return read_nifti(path, channels, keep_integers)


def companion_files(path: Path) -> list[Path]:
    """Returns the other files that reading this one depends on."""
    if itk.is_itk(path):
        return itk.data_files(path)
    if analyze.is_pair(path) and not is_dicom(path):
        return [file for file in analyze.pair_files(path) if file != path]
    return tiff_stacks.spacing_files(path) if names.is_tiff_stack(path) else []


def single_slice_scan(pixels: Array) -> Scan:
    """Converts (H, W, C) pixels to a single-slice scan. The top of the image is anterior."""
    return Scan(Volume(pixels.T[..., None].astype(np.float32), _IMAGE_AFFINE), None, ())


def read_label_file(path: Path, scan: Grid, channels: int, warnings: list[str]) -> Volume:
    """Reads a mask's stored values. A 2D mask is aligned with its image pixel for pixel."""
    if names.is_2d_image(path):
        if not scan.is_single_slice:
            raise UnusableFile(path, "is a 2D image, but its scan is a volume. Give a 3D mask.")
        return Volume(read_2d_mask(path).T[None, ..., None], _IMAGE_AFFINE)
    if names.is_tiff_stack(path):
        mask = tiff_stacks.read_stack(path, channels, scan.spacing_mm)
    else:
        mask = read_scan(path, channels, keep_integers=True)
    if scan.is_single_slice:
        raise UnusableFile(path, "is a volume, but its scan is a 2D image. Give a PNG mask.")
    if mask.has_position or np.allclose(mask.volume.affine, scan.affine, atol=1e-4):
        return mask.volume
    warnings.append(
        "has no affine, as its format holds no orientation, so it is laid on its scan voxel for "
        "voxel. Check that it is not flipped."
    )
    return Volume(mask.volume.voxels, scan.affine)
