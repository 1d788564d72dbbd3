"""Loads the inputs of `medloom.load`: paths, arrays, and nibabel, SimpleITK or Pillow images."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from medloom.core.errors import UserError
from medloom.data.cases import UNKNOWN, Case, Source
from medloom.data.layouts.channels import channel_files
from medloom.data.layouts.dicom import SeriesFinder, with_series
from medloom.data.reading import LoadedImage, checked_image, load_image
from medloom.io.files import UnusableFile, absolute
from medloom.io.formats import itk
from medloom.io.formats.images import pixels_of
from medloom.io.formats.nifti import Scan, from_array, from_image, to_image
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array

IN_MEMORY = Path("the image")


def is_path(image: object) -> bool:
    return isinstance(image, str | os.PathLike)


def is_batch_of_images(image: Any) -> bool:
    """Returns whether a 2D model was given several images."""
    holds_paths = isinstance(image, np.ndarray) and image.dtype.kind == "U"
    return holds_paths or isinstance(image, list | tuple | Iterator)


def channels_of(volume: Any) -> list[Any]:
    return list(volume) if isinstance(volume, list | tuple) else [volume]


def image_in_memory(image: Any, model: ModelInfo) -> tuple[Case, LoadedImage]:
    path = absolute(image) if is_path(image) else IN_MEMORY
    case = Case(Source(Path()), (path,), model.modalities[0], "", "")
    loaded = load_image(path, model.dicom_intensities) if is_path(image) else _from_pixels(image)
    return case, loaded


def _from_pixels(image: Any) -> LoadedImage:
    from PIL.Image import Image

    if itk.is_image(image) and image.GetDepth() <= 1:
        image = itk.voxels_of(image, IN_MEMORY)[0][:, :, 0].swapaxes(0, 1)
    pixels = pixels_of(image) if isinstance(image, Image) else np.asarray(image)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if not (is_image and pixels.size and pixels.dtype.kind in "uif"):
        raise UserError(
            "a 2D image is a path, a Pillow image, or numbers of shape (H, W) or (H, W, 3); "
            f"this is a {type(image).__name__} of shape {pixels.shape}."
        )
    return checked_image(np.atleast_3d(pixels)[..., :3], IN_MEMORY)


def scan_of(image: Any, channels: int, affine: ArrayLike | None) -> Scan:
    """Converts a volume in memory to a scan. Only an array needs an `affine`."""
    if hasattr(image, "get_fdata") or itk.is_image(image):
        if affine is not None:
            raise UserError("this image already has an affine. Give an affine only with an array.")
        if itk.is_image(image):
            return from_array(*itk.voxels_of(image, IN_MEMORY), IN_MEMORY, channels)
        if hasattr(image.header, "get_sform") and image.affine is not None:
            return from_image(image, IN_MEMORY, channels)
        image, affine = image.get_fdata(), image.affine
    voxels = np.asarray(image)
    if not (voxels.ndim in (3, 4) and voxels.size and voxels.dtype.kind in "buif"):
        raise UserError(
            "a volume is a path, an image of nibabel or SimpleITK, or numbers of shape (X, Y, Z); "
            f"this is a {type(image).__name__} of shape {voxels.shape}."
        )
    if affine is None or np.shape(affine) != (4, 4):
        raise UserError(
            "the voxels need a 4 × 4 `affine` for their spacing and orientation, as in nibabel: "
            "for RAS axes, np.diag([*spacing_mm, 1])."
        )
    return from_array(voxels, np.asarray(affine, np.float64), IN_MEMORY, channels)


def as_type_of(image: Any, label_map: Array, scan: Scan) -> Any:
    """Returns an (X, Y, Z) label map as an object of the library that `image` came from."""
    if itk.is_image(image):
        return itk.image_like(label_map, image)
    is_array = not (is_path(image) or hasattr(image, "get_fdata"))
    return label_map if is_array else to_image(label_map, scan.header)


def volume_case(paths: Sequence[Any], channels: int) -> Case:
    """Returns the case of a volume whose channels are given as paths, or in memory."""
    if not any(map(is_path, paths)):
        return Case(Source(Path()), (IN_MEMORY,) * len(paths), (UNKNOWN,) * len(paths), "", "")
    if not all(map(is_path, paths)):
        raise UserError("the channels of a scan are either all paths, or all in memory.")
    files = tuple(map(absolute, paths))
    if len(files) == 1:
        files = tuple(channel_files(files[0], channels))
    case = Case(Source(files[0].parent), files, (UNKNOWN,) * len(files), "", "")
    case = with_series(case, [SeriesFinder().at(file, as_volume=True) for file in files])
    if case.dimensions == 2:
        raise UnusableFile(files[0], "is a 2D image, and the model takes volumes. Give a volume.")
    return case
