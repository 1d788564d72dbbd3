"""PyTorch's own files, read without running any code they may hold."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from medloom.io.files import UnusableFile


def read_torch_file(path: Path) -> Any:
    import torch

    if not path.is_file():
        raise UnusableFile(path, "is not a file. Check the path.")
    try:
        if zipfile.is_zipfile(path):
            # torch does not check the archive's checksums.
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        reason = "is not a checkpoint of plain tensors; loading anything else could run code."
        raise UnusableFile(path, f"{reason} Save its state dict alone.") from None
    except (OSError, EOFError, LookupError, RuntimeError, ValueError, zipfile.BadZipFile):
        raise UnusableFile(path, "is damaged or not a PyTorch checkpoint. Copy it again.") from None
