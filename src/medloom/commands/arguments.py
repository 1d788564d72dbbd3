"""Takes the arguments that only Python can give, and refuses those of a wrong type."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from medloom.core.errors import UserError
from medloom.data.frames import is_frame, saved_as_table

DATA_ARGUMENTS = ("data", "inputs")
IN_MEMORY_HINT = " An image in memory goes to medloom.load(MODEL).predict or .embed."


@cache
def with_checked_arguments(command: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(command)

    @wraps(command)
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        for name, given in call.arguments.items():
            call.arguments[name] = value = _plain(given, name in DATA_ARGUMENTS)
            expected = signature.parameters[name].annotation
            if not _has_type(value, expected):
                hint = IN_MEMORY_HINT * (name in DATA_ARGUMENTS)
                raise UserError(
                    f"medloom.{command.__name__} cannot take a {type(given).__name__} as `{name}`, "
                    f"which is {_in_words(expected, name)}.{hint}"
                )
        return command(*call.args, **call.kwargs)

    # pickle finds a function by its name, which leads to this one only in the package itself.
    checked.__module__ = "medloom"
    return checked


def _plain(value: Any, is_data: bool) -> Any:
    """Replaces a DataFrame or a loaded model with its path, and any other collection by a list."""
    if is_frame(value):
        return saved_as_table(value) if is_data else value
    if hasattr(value, "stored_as"):
        return value.stored_as()
    if isinstance(value, np.generic):
        return value.item()
    is_collection = isinstance(value, Iterable) and getattr(value, "ndim", 1) == 1
    if is_collection and not isinstance(value, str | bytes | Mapping):
        return [_plain(item, is_data) for item in value]
    return value


def _has_type(value: Any, expected: Any) -> bool:
    """Types are strict, except that a number may be a whole number, or a flag."""
    adapter = TypeAdapter(expected)
    try:
        adapter.validate_python(value, strict=not isinstance(value, int | float))
    except ValidationError:
        return False
    return True


def _in_words(expected: Any, name: str) -> str:
    text = inspect.formatannotation(expected).replace("collections.abc.", "")
    paths = "a path or a DataFrame" if name in DATA_ARGUMENTS else "a path"
    return paths if "PathLike" in text else f"of the type {text}"
