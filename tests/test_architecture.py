"""The rules of docs/architecture.md that no import contract holds."""

import ast
from pathlib import Path

import pytest

import medloom
from medloom.methods import registry
from medloom.training.request import Request

SOURCE = Path(medloom.__file__).parent


def names_of_kinds():
    recipes = registry.recipe_files()
    methods = {Request.read(recipe, {}).recipe["method"] for recipe in recipes}
    tasks = {registry.method(method).training.task.name for method in methods}
    return {*recipes, *methods, *tasks, "open-clip", "timm", "base"}


def comparisons_by_name(source, names):
    """Yields the lines that compare a task, a method or a recipe with a fixed name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            parts = [*ast.walk(node)]
            words = {getattr(part, "attr", getattr(part, "id", None)) for part in parts}
            texts = {part.value for part in parts if isinstance(part, ast.Constant)}
            if words & {"task", "method", "recipe"} and texts & names:
                yield node.lineno


@pytest.mark.parametrize("line", ['info.task == "masks"', 'method in ("sat", "byol")'])
def test_a_branch_on_a_name_is_recognised(line):
    assert [*comparisons_by_name(line, names_of_kinds())] == [1]


def test_only_the_format_migration_branches_on_a_name():
    names = names_of_kinds()
    found = [
        f"{path.relative_to(SOURCE)}:{line}"
        for path in SOURCE.rglob("*.py")
        if path != SOURCE / "io" / "upgrade.py"
        for line in comparisons_by_name(path.read_text(encoding="utf-8"), names)
    ]
    assert found == []


def test_commands_holds_the_verbs_alone():
    verbs = {name for name in medloom.__all__ if name.islower() and name[0] != "_"}
    assert {path.stem for path in (SOURCE / "commands").rglob("*.py")} == verbs | {"__init__"}
