"""YAML in which every value is text until a setting's type converts it.

The usual loader reads `1e-4` as text and `no` as false.
"""

from pathlib import Path
from typing import Any

import yaml

from medloom.core.errors import UserError
from medloom.core.settings import Tree
from medloom.io.files import UnusableFile, read_text, shown


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> Tree:
    tree = parse_yaml(read_text(path), shown(path))
    if not isinstance(tree, dict):
        raise UnusableFile(path, "must hold `key: value` lines, as `medloom recipes NAME` prints.")
    return tree


class _Dumper(yaml.SafeDumper):
    """Lists on one line, so that a shape reads as a shape."""


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
