"""Writes settings.md from the settings classes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic_core import to_jsonable_python

from medloom.core.settings import Resume, Settings
from medloom.methods import registry
from medloom.methods.settings import ImageRunConfig, RunConfig, VolumeRunConfig
from medloom.training.request import Request

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

Change any setting with `--set KEY=VALUE`, or in a [YAML file](training.md#settings).
A recipe overrides many of these defaults, and `medloom recipes NAME` prints its values.
`python docs/write_settings.py` writes this page from the code.

When you [resume a run](training.md#resuming), a setting that you give must match its saved value,
unless the last column says otherwise. `epochs` must still give the same number of steps.
"""
HEADER = "| Setting | Default | Meaning | On resume |\n|---|---|---|---|"
RESUME_RULES = {
    Resume.MUST_MATCH: "",
    Resume.FITTED: "must match after it is fitted to the data",
    Resume.MEASURED: "must match; `auto` keeps the saved value",
    Resume.MAY_CHANGE: "may change",
    Resume.MACHINE: "may change; chosen again unless given",
    Resume.PATH: "the path may change, but not what the run learns from",
    Resume.PATH_OR_HUB: "the path or name may change, but not the content",
}


def groups(annotation: Any, key: str) -> Iterator[tuple[str, type[Settings]]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield key, annotation
    for member in get_args(annotation):
        yield from groups(member, key + ".NAME" * (get_origin(annotation) is dict))


def rows(config: type[Settings], group: type[Settings], prefix: str = "") -> Iterator[str]:
    """Yields a table row for each setting of `group`, which lies under `prefix` in `config`."""
    for name, field in group.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        is_value = not (field.is_required() or isinstance(default, Settings))
        if field.description or is_value:
            shown = f"`{json.dumps(to_jsonable_python(default))}`" if is_value else ""
            rule = RESUME_RULES[config.resume_rule(prefix + name)]
            yield f"| `{prefix}{name}` | {shown} | {field.description or ''} | {rule} |"
        for key, subgroup in groups(field.annotation, prefix + name):
            yield from rows(config, subgroup, f"{key}.")


def page() -> str:
    shared = {"Every recipe": RunConfig, "Volumes": VolumeRunConfig, "2D images": ImageRunConfig}
    recipes: dict[type[Settings], list[str]] = {}
    for name in registry.recipe_files():
        recipes.setdefault(type(Request.read(name, {}).config()), []).append(f"`{name}`")
    parts = [INTRODUCTION]
    sections = shared | {", ".join(names): config for config, names in recipes.items()}
    for title, config in sections.items():
        bases = (base for base in shared.values() if base in config.__mro__[1:])
        inherited = {row for base in bases for row in rows(base, base)}
        table = [row for row in dict.fromkeys(rows(config, config)) if row not in inherited]
        parts.append("\n".join([f"## {title}", "", HEADER, *table, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
