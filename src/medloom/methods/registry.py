"""Methods and recipes by name. A method is found by its folder, so adding one edits no list."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medloom.core.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from torch import Tensor

    from medloom.io.model_folder import ModelInfo
    from medloom.methods.settings import RunConfig
    from medloom.methods.training import Training

_FOLDER = Path(__file__).parent


def recipe_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in _FOLDER.glob("*/recipes/*.yaml")))


def recipe_file(name: str) -> Path:
    files = recipe_files()
    if name not in files:
        raise UserError(
            f"there is no recipe or file named {name}. {did_you_mean(name, files)} "
            "`medloom recipes` lists the recipes."
        )
    return files[name]


def _methods_with(file: str) -> list[str]:
    return sorted(path.parent.name for path in _FOLDER.glob(f"*/{file}.py"))


def config_class(method: str) -> type["RunConfig"]:
    """Imports no torch."""
    return _find(method, "settings", "CONFIG")


def training_class(method: str) -> type["Training[Any, Any]"]:
    return _find(method, "method", "TRAINING")


def checkpoint_reader(method: str) -> Callable[[Path], tuple["ModelInfo", dict[str, "Tensor"]]]:
    return _find(method, "published", "read_checkpoint")


def _find(method: str, file: str, name: str) -> Any:
    # The name may come from a model folder, so it is checked before it reaches an import.
    if method not in (known := _methods_with(file)):
        raise UserError(
            f"{method!r} is not a method that can be used here. {did_you_mean(method, known)}"
        )
    return getattr(import_module(f"{__package__}.{method}.{file}"), name)
