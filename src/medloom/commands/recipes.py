"""`medloom recipes`"""

from medloom.commands.configuration import Request
from medloom.commands.wording import text_table
from medloom.io.yaml_files import to_yaml
from medloom.methods import registry


def recipes(name: str | None = None) -> str:
    """The list of recipes or, given a name, every setting of that one as YAML."""
    if name is not None:
        return to_yaml(Request.read(name, {}).config().tree()).rstrip()
    # A recipe's first line is a comment that says what it is for.
    files = registry.recipe_files().items()
    return text_table(
        [
            {
                "Recipe": name,
                "What it does": path.read_text(encoding="utf-8").partition("\n")[0][2:],
            }
            for name, path in files
        ]
    )
