"""Checks the rules of docs/architecture.md that the import contracts do not enforce."""

import ast
import re
from pathlib import Path

import pytest

import medloom
from medloom.methods import registry
from medloom.training.request import Request

SOURCE = Path(medloom.__file__).parent


def registered_names():
    recipes = registry.recipe_files()
    methods = {Request.read(recipe, {}).recipe["method"] for recipe in recipes}
    tasks = {registry.method(method).training.task.name for method in methods}
    return {*recipes, *methods, *tasks, "open-clip", "timm", "base"}


def comparisons_by_name(source, names):
    """Yields the lines that compare a task, a method or a recipe with a fixed name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            nodes = [*ast.walk(node)]
            identifiers = {getattr(child, "attr", getattr(child, "id", None)) for child in nodes}
            constants = {child.value for child in nodes if isinstance(child, ast.Constant)}
            if identifiers & {"task", "method", "recipe"} and constants & names:
                yield node.lineno


@pytest.mark.parametrize("line", ['info.task == "masks"', 'method in ("sat", "byol")'])
def test_a_branch_on_a_name_is_recognised(line):
    assert [*comparisons_by_name(line, registered_names())] == [1]


def test_only_the_format_migration_branches_on_a_name():
    names = registered_names()
    branches = [
        f"{path.relative_to(SOURCE)}:{line}"
        for path in SOURCE.rglob("*.py")
        if path != SOURCE / "io" / "upgrade.py"
        for line in comparisons_by_name(path.read_text(encoding="utf-8"), names)
    ]
    assert branches == []


def test_the_commands_package_has_one_module_per_public_function():
    verbs = {name for name in medloom.__all__ if name.islower() and name[0] != "_"}
    assert {path.stem for path in (SOURCE / "commands").rglob("*.py")} == verbs | {"__init__"}


def test_every_file_that_the_architecture_page_cites_exists():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
    cited = re.findall(r"`(\w+/[\w/]*(?:\.py|/))`", page)
    assert len(cited) > 10
    assert [path for path in cited if not (SOURCE / path).exists()] == []
