"""A request to train: a recipe, and the user's overrides of its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from medloom.core.errors import UserError, listing
from medloom.core.settings import NULLS, Resume, Tree, check, flatten, merge, unflatten
from medloom.io.files import PathLike, UnusableFile, absolute, read_yaml
from medloom.io.model_folder import TIMM_FOLDER, is_name
from medloom.io.upgrade import upgrade_run
from medloom.methods import registry
from medloom.methods.registry import MethodSpec
from medloom.methods.settings import RunConfig

LENGTHS = ("steps", "epochs", "minutes")
VARIANTS = {
    "for_images": "For images",
    "for_volumes": "For volumes",
    "for_unet": "With network=unet",
    "for_image_encoders": "With a 2D encoder as --init",
    "for_transformers": "If that has no batch norm, like a ViT,",
}
"""The sections of a recipe that apply only in some cases, in the order in which they are merged."""


@dataclass(frozen=True)
class Request:
    recipe: Tree
    overrides: Tree
    """The settings from the user's flags and YAML file."""
    variants: dict[str, Tree]
    """The settings that the recipe changes in each of the `VARIANTS` that it has."""

    @classmethod
    def read(cls, recipe: PathLike, flags: Mapping[str, Any]) -> "Request":
        path = absolute(recipe)
        from_file = path.is_file() and str(recipe) not in registry.recipe_files()
        in_file = upgrade_run(unflatten(read_yaml(path))) if from_file else {}
        if from_file and not in_file.keys() & {"recipe", "method"}:
            raise UnusableFile(
                path, "names no recipe. Start it with a line such as `recipe: segment-small`."
            )
        name = str(in_file.pop("recipe", in_file.get("method")) if from_file else recipe)
        flags = unflatten(flags)
        if len(lengths := [key for key in LENGTHS if flags.get(key) is not None]) > 1:
            raise UserError(
                f"--{lengths[0]} and --{lengths[1]} both set the run's length. Give one."
            )
        base = _read_recipe(name)
        in_file = with_paths_from(path.parent, in_file, registry.method(base["method"]).config)
        overrides = merge(_with_one_length(in_file), _with_one_length(flags))
        for key in ("recipe", "method"):
            if overrides.get(key, base[key]) != base[key]:
                raise UserError(
                    f"{key} is {base[key]} in the recipe {name}, and cannot be set. "
                    "Name another recipe."
                )
        return cls(base, overrides, {name: base.pop(name) for name in VARIANTS if name in base})

    def with_variant(self, name: str) -> "Request":
        return replace(self, recipe=merge(self.recipe, self.variants.get(name, {})))

    @property
    def method(self) -> MethodSpec:
        return registry.method(self.recipe["method"])

    @property
    def auto_keys(self) -> set[str]:
        """The settings that are left to `auto`, before `--init` or a base fills any of them in."""
        defaults = {name: field.default for name, field in self.method.config.model_fields.items()}
        settings = flatten(merge(defaults, self.recipe, self.overrides))
        return {key for key, value in settings.items() if value == "auto"}

    def refuse_unknown_keys(self) -> None:
        """Refuses unknown keys at once, and with them any wrong values."""
        settings = merge(self.recipe, self.overrides)
        try:
            self.method.config.model_validate(settings)
        except ValidationError as error:
            # Other errors may vanish with the settings of `--init`, or of a saved run.
            if any(detail["type"] == "extra_forbidden" for detail in error.errors()):
                check(self.method.config, settings)

    def config(
        self, fixed: Tree | None = None, defaults: Tree | None = None, source: str = "--init"
    ) -> RunConfig:
        """`fixed` and `defaults` come from `source`. The user may override only the defaults."""
        fixed, inherited = fixed or {}, merge(defaults or {}, fixed or {})
        # An override of `auto` yields to an inherited value, which is the one that fits.
        inherited_keys = [f"{key}." for key in flatten(inherited)]
        overrides = {
            key: value
            for key, value in flatten(self.overrides).items()
            if not (value == "auto" and any(k.startswith(f"{key}.") for k in inherited_keys))
        }
        config = check(self.method.config, merge(self.recipe, inherited, unflatten(overrides)))
        final = flatten(config.tree())
        if conflicts := [
            f"{key} is {final.get(key, 'set')}, but {value} there"
            for key, value in flatten(fixed).items()
            if final.get(key, "set") != value
        ]:
            raise UserError(
                f"the network of {source} does not fit these settings\n{listing(conflicts)}\n"
                f"{source} brings its own network: remove those settings."
            )
        return config


def _read_recipe(name: str) -> Tree:
    """Like a user's file, a recipe may name the `recipe` that it changes."""
    own = read_yaml(registry.recipe_file(name))
    parent = own.pop("recipe", name)
    return merge({} if parent == name else _read_recipe(parent), own, {"recipe": name})


def _with_one_length(layer: Tree) -> Tree:
    """A layer that sets the run's length replaces that of the layers under it."""
    unset = dict.fromkeys(LENGTHS) | {"earlier_lengths": ()}
    return unset | layer if layer.keys() & LENGTHS else layer


def with_paths_from(folder: Path, settings: Tree, config_class: type[RunConfig]) -> Tree:
    """Returns the settings with every path absolute, taking relative ones from `folder`."""

    def resolve(value: Any, may_be_on_hub: bool) -> Any:
        if isinstance(value, list | tuple):
            return [resolve(path, may_be_on_hub) for path in value]
        if str(value).startswith(TIMM_FOLDER):
            return TIMM_FOLDER + resolve(value.removeprefix(TIMM_FOLDER), False)
        if value in NULLS or is_name(value):
            return value
        path = absolute(folder / Path(str(value)).expanduser())
        return value if may_be_on_hub and not path.is_dir() else str(path)

    if isinstance(settings.get("data"), str | list):
        settings = settings | {"data": {"sources": settings["data"]}}
    paths = {
        key: resolve(value, rule is Resume.PATH_OR_HUB)
        for key, value in flatten(settings).items()
        if (rule := config_class.resume_rule(key)).is_path
    }
    if isinstance(sources := paths.get("data.sources"), str):
        paths["data.sources"] = [sources] if sources else []
    return merge(settings, unflatten(paths))
