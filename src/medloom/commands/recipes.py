"""`medloom recipes`"""

from collections.abc import Iterator

from medloom.core.results import Text, text_table
from medloom.core.settings import Settings, flatten
from medloom.io.files import to_yaml
from medloom.methods import registry
from medloom.training.request import Request


def recipes(name: str | None = None) -> str:
    """The list of recipes or, given a name, every setting of that one as commented YAML."""
    if name is not None:
        request = Request.read(name, {})
        lines = list(_explained(request.config()))
        for kind, own in request.by_dimensions.items():
            changes = ", ".join(f"{key}={value}" for key, value in flatten(own).items())
            lines.append(f"# For {'images' if kind == 2 else 'volumes'} the recipe has: {changes}")
        return Text("\n".join(lines))
    # A recipe's first line is a comment that says what it is for.
    files = registry.recipe_files().items()
    table = text_table(
        [
            {
                "Recipe": name,
                "What it does": path.read_text(encoding="utf-8").partition("\n")[0][2:],
            }
            for name, path in files
        ]
    )
    return Text(table)


def _explained(settings: Settings) -> Iterator[str]:
    """Lines of YAML, each setting under its description."""
    values = settings.tree()
    for name, field in type(settings).model_fields.items():
        if field.description:
            yield f"# {field.description}"
        if isinstance(group := getattr(settings, name), Settings):
            yield f"{name}:"
            yield from (f"  {line}" for line in _explained(group))
        else:
            yield from to_yaml({name: values[name]}).splitlines()
