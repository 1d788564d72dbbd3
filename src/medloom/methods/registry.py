"""Methods and recipes by name. A method is found by its folder, so adding one edits no list.

Another package names its own folder in an entry point of the group `medloom.methods`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from medloom.core.errors import UserError, did_you_mean
from medloom.io.model_folder import ImportedModel

if TYPE_CHECKING:
    from medloom.io.model_folder import ModelFolder
    from medloom.methods.settings import RunConfig
    from medloom.methods.training import Training

_FOLDER = Path(__file__).parent


@cache
def _packages() -> dict[str, str]:
    """Each method's. One in another's folder, such as `sat.knowledge`, has a dot in its name."""
    folders = (path.parent.relative_to(_FOLDER) for path in _FOLDER.glob("*/**/method.py"))
    own = {name: f"{__package__}.{name}" for name in (".".join(own.parts) for own in folders)}
    return {entry.name: entry.module for entry in entry_points(group="medloom.methods")} | own


def recipe_files() -> dict[str, Path]:
    """Another package's recipe never takes the place of one of medloom's."""
    others = (name for name in _packages().values() if not name.startswith(f"{__package__}."))
    specs = filter(None, map(find_spec, others))
    folders = [Path(own) for spec in specs for own in spec.submodule_search_locations or ()]
    folders += _FOLDER.iterdir()
    files = {path.stem: path for folder in folders for path in folder.glob("recipes/*.yaml")}
    return dict(sorted(files.items()))


def recipe_file(name: str) -> Path:
    files = recipe_files()
    if name not in files:
        raise UserError(
            f"there is no recipe or file named {name}. {did_you_mean(name, files)} "
            "`medloom recipes` lists the recipes."
        )
    return files[name]


def config_class(method: str) -> type["RunConfig"]:
    """medloom's own import no torch."""
    return _find(method, "settings", "CONFIG")


def training_class(method: str) -> type["Training[Any, Any]"]:
    return _find(method, "method", "TRAINING")


def base_reader(method: str) -> Callable[[Any], "ModelFolder"] | None:
    """For a method that adapts a pretrained model, which its settings name."""
    folder = method.partition(".")[0]
    return _find(folder, "base", "open_base") if (_FOLDER / folder / "base.py").exists() else None


def checkpoint_reader(kind: str) -> Callable[[Sequence[str]], "ImportedModel"]:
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
    if method not in _packages():
        raise UserError(
            f"{method!r} is not a method that can be used here. If it comes from another package, "
            f"install that. {did_you_mean(method, _packages())}"
        )
    return getattr(import_module(f"{_packages()[method]}.{file}"), name)
