"""From a recipe, a YAML file and flags to checked settings."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medloom.commands.resuming import BASE_KEYS
from medloom.core.errors import UserError, listing
from medloom.core.settings import NULLS, Settings, Tree, check, flatten, merge, unflatten
from medloom.data.settings import DataSettings
from medloom.io.files import PathLike, UnusableFile, absolute, parse_yaml, read_yaml
from medloom.io.model_folder import is_name
from medloom.io.run_folder import RunFolder
from medloom.methods import registry
from medloom.methods.settings import RunConfig

LENGTHS = ("steps", "epochs", "minutes")


def parse_assignments(assignments: Sequence[str]) -> Tree:
    """`--set KEY=VALUE` flags. A value is plain text, unless it is a [list] or a {mapping}."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (key and equals):
            raise UserError(
                f"--set {assignment} needs the form KEY=VALUE, as in --set optimizer.lr=1e-3."
            )
        values[key.strip()] = (
            parse_yaml(value, f"--set {key}") if value.startswith(("[", "{")) else value
        )
    return values


def as_sources(data: PathLike | Sequence[PathLike]) -> tuple[str, ...]:
    paths = data if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UserError(
                f"this takes paths, and was given a {type(path).__name__}. Save a table as a file; "
                "an image in memory goes to medloom.load(MODEL).predict or .embed."
            )
    return tuple(str(absolute(path)) for path in paths)


class _DataOnly(Settings):
    data: DataSettings


def data_settings(
    data: PathLike | Sequence[PathLike], overrides: Mapping[str, Any] | None
) -> DataSettings:
    """For the commands whose `--set` reaches only `data.*`."""
    return check(_DataOnly, unflatten({**(overrides or {}), "data.sources": as_sources(data)})).data


def as_read_by(settings: DataSettings, model: PathLike) -> DataSettings:
    """A run's own tables are read as it read them. A model folder does not know them."""
    path = absolute(model)
    folds = (own.parent for own in sorted(path.glob("*/config.yaml")))
    for run in map(RunFolder, (path, path.parent, *folds)):
        saved = read_yaml(run.config).get("data", {}) if run.inputs.is_file() else {}
        if saved and {*settings.sources} <= {*saved["sources"]}:
            known = {key: saved[key] for key in ("columns", "findings") if key in saved}
            return check(DataSettings, merge(known, settings.model_dump(exclude_unset=True)))
    return settings


@dataclass(frozen=True)
class Request:
    """What was asked for: a built-in recipe, and the user's own choices on top of it."""

    recipe: Tree
    chosen: Tree
    by_dimensions: dict[int, Tree]
    """What a recipe that takes both kinds of data changes for one of them."""

    @classmethod
    def read(cls, recipe: PathLike, overrides: Mapping[str, Any]) -> "Request":
        path = absolute(recipe)
        from_file = path.is_file() and str(recipe) not in registry.recipe_files()
        own = _read_own_file(path) if from_file else {}
        name = str(own.pop("recipe", own.get("method")) if from_file else recipe)
        flags = unflatten(overrides)
        if len(lengths := [key for key in LENGTHS if flags.get(key) is not None]) > 1:
            raise UserError(
                f"--{lengths[0]} and --{lengths[1]} both set the run's length. Give one."
            )
        base: Tree = {"recipe": name} | read_yaml(registry.recipe_file(name))
        chosen = merge(_with_one_length(own), _with_one_length(flags))
        for key in ("recipe", "method"):
            if chosen.get(key, base[key]) != base[key]:
                raise UserError(
                    f"{key} is {base[key]} in the recipe {name}, and cannot be set. "
                    "Name another recipe."
                )
        changes = {2: base.pop("for_images", {}), 3: base.pop("for_volumes", {})}
        return cls(base, chosen, {kind: own for kind, own in changes.items() if own})

    def config(
        self, network: Tree | None = None, defaults: Tree | None = None, giver: str = "--init"
    ) -> RunConfig:
        """`network` and `defaults` come from `giver`. The user may overrule only the second."""
        kind = registry.config_class(self.recipe["method"])
        network, inherited = network or {}, merge(defaults or {}, network or {})
        # `auto` asks for what fits, which is the inherited value.
        given = flatten(inherited)
        chosen = {
            key: value
            for key, value in flatten(self.chosen).items()
            if not (value == "auto" and any(f"{other}.".startswith(f"{key}.") for other in given))
        }
        config = check(kind, merge(self.recipe, inherited, unflatten(chosen)))
        final = flatten(config.tree())
        if clashes := [
            f"{key} is {final.get(key, 'set')}, but {value} there"
            for key, value in flatten(network).items()
            if final.get(key, "set") != value
        ]:
            raise UserError(
                f"the network of {giver} does not fit these settings\n{listing(clashes)}\n"
                f"{giver} brings its own network: remove those settings."
            )
        return config


def _with_one_length(layer: Tree) -> Tree:
    """A layer that sets the run's length replaces that of the layers under it."""
    return dict.fromkeys(LENGTHS) | layer if layer.keys() & LENGTHS else layer


def _read_own_file(path: Path) -> Tree:
    """A user's YAML file. Its paths are relative to itself."""
    tree = unflatten(read_yaml(path))
    if not tree.keys() & {"recipe", "method"}:
        raise UnusableFile(
            path, "names no recipe. Start it with a line such as `recipe: segment-small`."
        )

    def beside(written: Any) -> str:
        return str(absolute(path.parent / Path(str(written)).expanduser()))

    if isinstance(tree.get("data"), str | list):
        tree["data"] = {"sources": tree["data"]}
    if sources := tree.get("data", {}).get("sources"):
        tree["data"]["sources"] = list(
            map(beside, [sources] if isinstance(sources, str) else sources)
        )
    for key, base in flatten(tree).items():
        if key in BASE_KEYS and base and Path(beside(base)).is_dir():
            tree = merge(tree, unflatten({key: beside(base)}))
    if tree.get("init") not in NULLS and not is_name(tree["init"]):
        tree["init"] = beside(tree["init"])
    return tree
