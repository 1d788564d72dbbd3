"""Reads and verifies NIfTI files, and writes results with exactly the same geometry."""

import gzip
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core.errors import counted
from medloom.core.memory import claim_memory
from medloom.io.files import UnusableFile, damaged, replacing
from medloom.io.volume import Array, Grid, Volume, check_voxels, size_text

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_MAX_DEFLATE_RATIO = 1032
_VOXELS_PER_READ = 2**21
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@dataclass(frozen=True)
class Scan:
    volume: Volume
    """The voxels in the file's axis order: float32, except that a mask may keep its integers."""
    header: Any
    warnings: tuple[str, ...]
    has_position: bool = True
    """False if the file's format cannot say where the voxels lie in the patient."""


def read_nifti(path: Path, channels: int = 1, keep_integers: bool = False) -> Scan:
    """A fourth axis is accepted only where it holds the expected number of channels."""
    from nibabel import Nifti1Header, Nifti1Image, Nifti2Header, Nifti2Image
    from nibabel.spatialimages import HeaderDataError

    try:
        with decompressed(path) as stream:
            start = stream.read(Nifti2Header.sizeof_hdr)
            is_nifti1 = Nifti1Header.may_contain_header(start)
            if not (is_nifti1 or Nifti2Header.may_contain_header(start)):
                problem = "is not a NIfTI file, or its header is damaged" if start else "is empty"
                raise UnusableFile(path, f"{problem}. Copy or export it again.")
            stream.seek(0)
            image = (Nifti1Image if is_nifti1 else Nifti2Image).from_stream(stream)
            check_size(image, path, stream)
            scan = from_image(image, path, channels, keep_integers)
            stream.read(1)  # reaching the end makes gzip verify its checksum
            return scan
    except (OSError, EOFError, zlib.error, HeaderDataError, ValueError) as error:
        raise damaged(path, error) from None


@contextmanager
def decompressed(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        # Detect gzip from the content: browsers decompress a .nii.gz but keep its name.
        yield gzip.GzipFile(fileobj=file) if file.peek(3)[:3] == b"\x1f\x8b\x08" else file


def check_size(image: Any, path: Path, stream: Any) -> None:
    """Refuses a nibabel image whose voxels cannot fit in the file, before any are allocated."""
    ratio = _MAX_DEFLATE_RATIO if isinstance(stream, gzip.GzipFile) else 1
    needed = math.prod(image.shape) * image.get_data_dtype().itemsize
    if needed > path.stat().st_size * ratio:
        raise damaged(path, f"its header claims {needed:,} bytes, more than the file holds")


def from_array(
    voxels: Array, affine: Array, path: Path, channels: int = 1, warnings: Sequence[str] = ()
) -> Scan:
    """Wraps (X, Y, Z) or (X, Y, Z, C) voxels as a scan, with a NIfTI header for its masks."""
    from nibabel import Nifti1Image

    _check_affine(affine, path)
    image = Nifti1Image(voxels.astype(np.float32, copy=False), affine)
    image.set_sform(affine, "scanner")
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    # A qform cannot hold the shear of a tilted gantry.
    image.set_qform(affine, "scanner" if np.allclose(axes.T @ axes, np.eye(3), atol=1e-3) else 0)
    image.header.set_xyzt_units("mm")
    return replace(from_image(image, path, channels), warnings=tuple(warnings))


def _check_affine(affine: Array, path: Path) -> None:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise UnusableFile(path, "has an affine that gives its voxels no size. Export it again.")


def from_image(image: Any, path: Path, channels: int = 1, keep_integers: bool = False) -> Scan:
    """Converts a nibabel image to a scan. `path` names it in messages."""
    shape = (*image.shape, 1, 1)[: max(3, len(image.shape))]
    check_voxels(path, image.shape)
    if math.prod(shape[3:]) not in (1, channels):
        raise UnusableFile(
            path,
            f"is 4D ({size_text(image.shape)}), but should have {counted(channels, 'channel')}. "
            "Save each frame as a 3D file, or name the channels in a dataset.json.",
        )
    if image.get_data_dtype().kind not in "biuf":
        raise UnusableFile(path, "holds colour or complex voxels. Save one real value per voxel.")
    affine = np.array(image.affine, dtype=np.float64)
    affine[:3] *= _MM_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1.0)
    _check_affine(affine, path)
    if hasattr(getattr(image.dataobj, "file_like", None), "read"):
        voxels = _read_in_chunks(image.dataobj, keep_integers)
    else:
        voxels = image.get_fdata(caching="unchanged", dtype=np.float32)
    volume = Volume(np.moveaxis(voxels.reshape(*shape[:3], -1), -1, 0), affine)
    return Scan(volume, image.header, _geometry_warnings(image.header, volume.grid))


def _read_in_chunks(proxy: Any, keep_integers: bool) -> Array:
    """Reads from an open file. At once, nibabel would take up to 16 bytes for each voxel."""
    from nibabel.arrayproxy import ArrayProxy

    scaling = proxy.slope, proxy.inter
    is_kept = keep_integers and proxy.dtype.kind in "iu" and scaling == (1, 0)
    dtype = proxy.dtype if is_kept else np.dtype(np.float32)
    count = math.prod(proxy.shape)
    claim_memory(count * (dtype.itemsize + 3))  # a label map is copied as int16, and compared
    voxels = np.empty(count, dtype)
    for start in range(0, count, _VOXELS_PER_READ):
        chunk = voxels[start : start + _VOXELS_PER_READ]
        layout = chunk.shape, proxy.dtype, proxy.offset + start * proxy.dtype.itemsize, *scaling
        chunk[:] = np.asarray(ArrayProxy(proxy.file_like, layout, mmap=False), dtype)
    return voxels.reshape(proxy.shape, order="F")


def _geometry_warnings(header: Any, grid: Grid) -> tuple[str, ...]:
    if not (header["sform_code"] or header["qform_code"]):
        return ("has neither a qform nor an sform, so its orientation is unknown.",)
    if header["sform_code"] and header["qform_code"]:
        sform, qform = Grid(grid.shape, header.get_sform()), Grid(grid.shape, header.get_qform())
        if (gap := sform.distance_mm(qform)) > min(grid.spacing_mm) / 2:
            return (f"has a qform and an sform that lie {gap:.0f} mm apart; the sform is used.",)
    return ()


def to_image(voxels: Array, like: Any) -> Any:
    """Returns (X, Y, Z) voxels as an image with the qform and the sform of the header `like`.

    Both are copied because viewers differ in which they use. Nothing else is copied: free-text
    fields and extensions may identify the patient.
    """
    from nibabel import Nifti1Image, Nifti2Header, Nifti2Image

    # The header of a .hdr and .img pair extends that of a single file.
    image_class = Nifti2Image if isinstance(like, Nifti2Header) else Nifti1Image
    header = image_class.header_class()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    for field in _GEOMETRY_FIELDS:
        header[field] = like[field]
    return image_class(voxels, header.get_best_affine(), header)


def write_nifti(path: Path, voxels: Array, like: Any) -> None:
    with replacing(path) as partial:
        to_image(voxels, like).to_filename(partial)
