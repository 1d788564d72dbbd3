"""Reads a volume that is stored as a `.hdr` and an `.img` file: a NIfTI pair, or Analyze 7.5."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from medloom.io import names
from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.nifti import Scan, check_size, decompressed, from_array, from_image
from medloom.io.volume import check_voxels, claim_voxels


def is_pair(path: Path) -> bool:
    return names.has_suffix(path, names.PAIR_HEADERS + names.PAIR_VOXELS)


def pair_files(path: Path) -> tuple[Path, Path]:
    """Returns the header and the file of voxels, given either."""

    def beside(suffixes: tuple[str, ...]) -> Path:
        if names.has_suffix(path, suffixes):
            return path
        spellings = (*suffixes, *map(str.upper, suffixes))
        files = [path.with_name(names.stem(path) + suffix) for suffix in spellings]
        if not (found := next(filter(Path.is_file, files), None)):
            reason = f"needs {files[0].name}, which does not exist. Put the two side by side."
            raise UnusableFile(path, reason)
        return found

    return beside(names.PAIR_HEADERS), beside(names.PAIR_VOXELS)


def read_pair(path: Path, channels: int = 1, keep_integers: bool = False) -> Scan:
    import nibabel as nib
    from nibabel.spatialimages import HeaderDataError

    try:
        path.stat()
        header_path, voxels_path = pair_files(path)
        with decompressed(header_path) as header, decompressed(voxels_path) as voxels:
            start = header.read(nib.Nifti2Header.sizeof_hdr)
            kinds = (nib.Nifti1Pair, nib.Nifti2Pair, nib.Spm2AnalyzeImage)
            kind = next((k for k in kinds if k.header_class.may_contain_header(start)), None)
            if kind is None:
                reason = "is not a NIfTI or Analyze header, or is damaged. Export it as NIfTI."
                raise UnusableFile(header_path, reason)
            header.seek(0)
            files = kind.make_file_map({"header": header, "image": voxels, "mat": ""})
            image = kind.from_file_map(files, mmap=False)
            check_size(image, voxels_path, voxels)
            if kind is not nib.Spm2AnalyzeImage:
                scan = from_image(image, path, channels, keep_integers)
            else:
                check_voxels(path, image.shape)
                claim_voxels(image.shape)
                if image.get_data_dtype().kind not in "biuf":
                    raise UnusableFile(path, "holds colour or complex voxels. Save real values.")
                warning = "is Analyze 7.5, so its orientation is unknown. Check left and right."
                values = image.get_fdata(dtype=np.float32)
                scan = from_array(values, image.affine, path, channels, [warning])
                scan = replace(scan, has_position=False)
            voxels.read(1)  # reaching the end makes gzip verify its checksum
            return scan
    except (OSError, EOFError, zlib.error, HeaderDataError, ValueError) as error:
        raise damaged(path, error) from None
