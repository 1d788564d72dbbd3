"""Writes settings.md from the settings' own classes."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic_core import to_jsonable_python

from medloom.core.settings import Settings
from medloom.methods import registry
from medloom.methods.settings import ImageRunConfig, RunConfig, VolumeRunConfig
from medloom.training.request import Request

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

Change any with `--set KEY=VALUE`, or in a [YAML file](training.md#settings).
A recipe overrules many of these defaults: `medloom recipes NAME` prints its own values.
`python docs/write_settings.py` writes this page from the code.
"""


def groups(annotation: Any, key: str) -> Iterator[tuple[str, type[Settings]]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield key, annotation
    for member in get_args(annotation):
        yield from groups(member, key + ".NAME" * (get_origin(annotation) is dict))


def rows(kind: type[Settings], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        is_value = not (field.is_required() or isinstance(default, Settings))
        if field.description or is_value:
            shown = f"`{json.dumps(to_jsonable_python(default))}`" if is_value else ""
            yield f"| `{prefix}{name}` | {shown} | {field.description or ''} |"
        for key, group in groups(field.annotation, prefix + name):
            yield from rows(group, f"{key}.")


def page() -> str:
    shared = {"Every recipe": RunConfig, "Volumes": VolumeRunConfig, "2D images": ImageRunConfig}
    recipes: dict[type[Settings], list[str]] = {}
    for name in registry.recipe_files():
        recipes.setdefault(type(Request.read(name, {}).config()), []).append(f"`{name}`")
    parts = [INTRODUCTION]
    for title, kind in (shared | {", ".join(own): kind for kind, own in recipes.items()}).items():
        bases = (base for base in shared.values() if base in kind.__mro__[1:])
        known = {row for base in bases for row in rows(base)}
        own = "\n".join(row for row in dict.fromkeys(rows(kind)) if row not in known)
        parts.append(f"## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n{own}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
