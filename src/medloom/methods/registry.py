"""Methods and recipes by name. A method is found by its folder, so adding one edits no list."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medloom.core.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from medloom.io.model_folder import Checkpoint, ModelFolder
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
    """One in another's folder, such as `sat.knowledge`, has a dot in its name."""
    folders = (path.parent.relative_to(_FOLDER) for path in _FOLDER.glob(f"*/**/{file}.py"))
    return sorted(".".join(folder.parts) for folder in folders)


def config_class(method: str) -> type["RunConfig"]:
    """Imports no torch."""
    return _find(method, "settings", "CONFIG")


def training_class(method: str) -> type["Training[Any, Any]"]:
    return _find(method, "method", "TRAINING")


def base_reader(method: str) -> Callable[[Any], "ModelFolder"] | None:
    """For a method that adapts a pretrained model, which its settings name."""
    folder = method.partition(".")[0]
    return _find(folder, "base", "open_base") if folder in _methods_with("base") else None


def checkpoint_reader(kind: str) -> Callable[[Sequence[str]], "Checkpoint"]:
    """`published.py` reads its method's own kind of checkpoint, `published_KIND.py` another."""
    files = {
        (path.stem.partition("_")[2] or path.parent.name).replace("_", "-"): path
        for path in _FOLDER.glob("*/published*.py")
    }
    if kind not in files:
        raise UserError(f"{kind!r} is no kind that can be imported. {did_you_mean(kind, files)}")
    return _find(files[kind].parent.name, files[kind].stem, "read_checkpoint")


def _find(method: str, file: str, name: str) -> Any:
    # The name may come from a model folder, so it is checked before it reaches an import.
    if method not in (known := _methods_with(file)):
        raise UserError(
            f"{method!r} is not a method that can be used here. {did_you_mean(method, known)}"
        )
    return getattr(import_module(f"{__package__}.{method}.{file}"), name)
