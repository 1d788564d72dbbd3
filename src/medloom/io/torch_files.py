"""Reads PyTorch checkpoints without running any code in them, and reads and writes safetensors."""

import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from medloom.core.errors import UserError, counted
from medloom.io.files import UnusableFile, absolute, replacing

if TYPE_CHECKING:
    from torch import Tensor


_SCALAR = np.float64().__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    *(_SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")),  # the second is NumPy 1's name
    *(np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType),
]
"""Training scripts often save a learning rate or a loss as one of these NumPy scalars."""


class UnsafeFile(UnusableFile):
    """A file whose pickle refers to a function or a class."""


def read_torch_file(path: Path, mapped: bool = False) -> Any:
    """With `mapped`, the file is memory-mapped, so tensors take memory only when they are used."""
    import torch

    if not path.is_file():
        raise UnusableFile(path, "is not a file. Check the path.")
    try:
        if zipped := zipfile.is_zipfile(path):
            # torch does not check the archive's checksums.
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and zipped)
    except pickle.UnpicklingError as error:
        error_class = UnsafeFile if "GLOBAL" in str(error) else UnusableFile
        reason = "is not a checkpoint of plain tensors; loading anything else could run code."
        raise error_class(path, f"{reason} Save its state dict alone.") from None
    except (OSError, EOFError, LookupError, RuntimeError, ValueError, zipfile.BadZipFile):
        raise UnusableFile(path, "is damaged or not a PyTorch checkpoint. Copy it again.") from None


def only_file(sources: Sequence[str]) -> Path:
    if len(sources) != 1:
        raise UserError(f"this kind of checkpoint is one file, not {len(sources)}.")
    return absolute(sources[0])


def read_safetensors(path: Path) -> dict[str, "Tensor"]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = load_file(path)
    except (OSError, SafetensorError) as error:
        raise UnusableFile(
            path, f"is missing or damaged ({error}). Copy the model again."
        ) from None
    refuse_nan(path, weights)
    return weights


def refuse_nan(path: Path, weights: Mapping[str, "Tensor"]) -> None:
    if keys := [key for key, weight in weights.items() if weight.isnan().any()]:
        raise UnusableFile(
            path,
            f"holds NaN in {counted(len(keys), 'tensor')}, such as {keys[0]}: it is damaged, or "
            "its training diverged. Copy the model again, or train it with a lower learning rate.",
        )


def read_state_dict(path: Path) -> dict[str, "Tensor"]:
    """Reads a published checkpoint's tensors, which may be under `module` or `state_dict`."""
    from torch import Tensor

    if path.suffix == ".safetensors":
        return read_safetensors(path)
    content = read_torch_file(path)
    while isinstance(content, dict):
        nested = [key for key in ("module", "state_dict") if isinstance(content.get(key), dict)]
        if not nested:
            return {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
        content = content[nested[0]]
    return {}


def write_safetensors(path: Path, weights: dict[str, "Tensor"]) -> None:
    from safetensors.torch import save

    with replacing(path) as partial:
        partial.write_bytes(save({key: value.cpu().contiguous() for key, value in weights.items()}))
