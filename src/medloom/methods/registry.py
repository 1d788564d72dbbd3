"""Methods and recipes by name. A method is found by its folder, so adding one edits no list.

Another package registers its folder through an entry point of the group `medloom.methods`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from medloom.core.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from medloom.io.model_folder import ImportedModel
    from medloom.methods.base import Training
    from medloom.methods.settings import RunConfig

_FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class MethodSpec:
    """The files of a method's folder. Each is imported only when it is needed."""

    package: str

    @property
    def config(self) -> type["RunConfig"]:
        """The settings class. Those of the built-in methods do not import torch."""
        return import_module(f"{self.package}.settings").CONFIG

    @property
    def training(self) -> type["Training[Any, Any]"]:
        return import_module(f"{self.package}.method").TRAINING

    @property
    def folders(self) -> list[Path]:
        spec = find_spec(self.package)
        return [*map(Path, (spec and spec.submodule_search_locations) or ())]

    def optional(self, file: str) -> ModuleType | None:
        """Returns a file that only some methods have, such as `export_open_clip`."""
        name = f"{self.package}.{file}"
        return import_module(name) if find_spec(name) else None


@cache
def _methods() -> dict[str, MethodSpec]:
    """Finds all methods. A nested one has a dotted name, such as `sat.knowledge`."""
    folders = (path.parent.relative_to(_FOLDER) for path in _FOLDER.glob("*/**/method.py"))
    packages = {entry.name: entry.module for entry in entry_points(group="medloom.methods")}
    names = sorted(".".join(folder.parts) for folder in folders)
    # Built-in methods come last, so that another package never replaces one or its recipes.
    packages = {name: package for name, package in packages.items() if name not in names}
    packages |= {name: f"{__package__}.{name}" for name in names}
    return {name: MethodSpec(package) for name, package in packages.items()}


def method(name: str) -> MethodSpec:
    # The name may come from a model folder, so it is checked before it reaches an import.
    if name not in _methods():
        raise UserError(
            f"{name!r} is not a method that can be used here. If it comes from another package, "
            f"install that. {did_you_mean(name, _methods())}"
        )
    return _methods()[name]


def recipe_files() -> dict[str, Path]:
    folders = (folder for spec in _methods().values() for folder in spec.folders)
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


def importer(kind: str) -> Callable[[Sequence[str]], "ImportedModel"]:
    """Returns a checkpoint reader: a method's `published.py`, or a `published_KIND.py`."""
    files = {
        (path.stem.partition("_")[2] or name).replace("_", "-"): f"{spec.package}.{path.stem}"
        for name, spec in _methods().items()
        for folder in spec.folders
        for path in folder.glob("published*.py")
    }
    if kind not in files:
        raise UserError(f"{kind!r} is not a known kind of checkpoint. {did_you_mean(kind, files)}")
    return import_module(files[kind]).read_checkpoint
