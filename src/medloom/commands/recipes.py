"""`medloom recipes`"""

from collections.abc import Iterator

from medloom.core.results import Text, text_table
from medloom.core.settings import Settings, flatten
from medloom.io.files import PathLike, to_yaml
from medloom.methods import registry
from medloom.training.request import VARIANTS, Request


def recipes(name: PathLike | None = None) -> str:
    """List the recipes or, given a name or a file, return its settings as commented YAML."""
    if name is not None:
        request = Request.read(name, {})
        lines = list(_commented_yaml(request.config()))
        for variant, settings in request.variants.items():
            changes = ", ".join(f"{key}={value}" for key, value in flatten(settings).items())
            changes = changes.replace("'", "")  # a recipe's values are loaded as text
            lines.append(f"# {VARIANTS[variant]} the recipe has: {changes}")
        return Text("\n".join(lines))
    # A recipe's first line is a comment that says what it is for.
    rows = [
        {"Recipe": name, "What it does": path.read_text(encoding="utf-8").partition("\n")[0][2:]}
        for name, path in registry.recipe_files().items()
    ]
    return Text(text_table(rows))


def _commented_yaml(settings: Settings) -> Iterator[str]:
    """Yields lines of YAML, with each setting under its description."""
    values = settings.tree()
    for name, field in type(settings).model_fields.items():
        if field.description:
            yield f"# {field.description}"
        if isinstance(group := getattr(settings, name), Settings):
            yield f"{name}:"
            yield from (f"  {line}" for line in _commented_yaml(group))
        else:
            yield from to_yaml({name: values[name]}).splitlines()
