"""Converts the arguments of the public functions, and refuses those of a wrong type."""

import inspect
import os
from collections.abc import Callable, Iterator, MappingView, Sequence, Set
from functools import cache, wraps
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from medloom.core.errors import UserError
from medloom.data.frames import is_frame, saved_as_table

MAX_NAME_BYTES = 255
DATA_ARGUMENTS = ("data", "inputs")
IN_MEMORY_HINT = " An image in memory goes to medloom.load(MODEL).predict or .embed."


@cache
def with_checked_arguments(command: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(command)

    @wraps(command)
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        for name, given in call.arguments.items():
            parameter, is_data = signature.parameters[name], name in DATA_ARGUMENTS
            if given is None and parameter.default is not parameter.empty:
                call.arguments[name] = parameter.default
                continue
            try:
                call.arguments[name] = _validated(_plain(given, is_data), parameter.annotation)
            except ValidationError:
                hint = IN_MEMORY_HINT if is_data else ""
                raise UserError(
                    f"medloom.{command.__name__} cannot take a {type(given).__name__} as `{name}`, "
                    f"which is {_in_words(parameter.annotation, is_data)}.{hint}"
                ) from None
            if name != "out" and "PathLike" in str(parameter.annotation):
                _refuse_long_text(name, call.arguments[name])
        return command(*call.args, **call.kwargs)

    # pickle looks a function up by name, and the command's module holds the unwrapped one.
    checked.__module__ = "medloom"
    return checked


def _plain(value: Any, is_data: bool) -> Any:
    """Replaces a DataFrame or a loaded model with its path, and any other collection by a list."""
    if is_frame(value):
        return saved_as_table(value) if is_data else value
    if hasattr(value, "_stored_as"):
        return value._stored_as()
    if (dimensions := getattr(value, "ndim", None)) == 0:
        return value.item()
    # Not any iterable: a SimpleITK image would yield each of its voxels.
    is_collection = dimensions == 1 or isinstance(value, Sequence | Set | MappingView | Iterator)
    if is_collection and not isinstance(value, str | bytes):
        return [_plain(item, is_data) for item in value]
    return value


def _validated(value: Any, expected: Any) -> Any:
    """Returns a scalar converted to the expected type, such as 5 for "5", and the rest as it is."""
    converted = TypeAdapter(expected).validate_python(value)
    return converted if isinstance(converted, str | int | float) else value


def _refuse_long_text(name: str, value: Any) -> None:
    """Such as a table's content, on which the file system would fail."""
    for text in value if isinstance(value, list) else [value]:
        if any(len(os.fsencode(part)) > MAX_NAME_BYTES for part in Path(str(text)).parts):
            raise UserError(f"`{name}` is {str(text)[:40]!r}..., which is too long for a path.")


def _in_words(expected: Any, is_data: bool) -> str:
    text = inspect.formatannotation(expected).replace("collections.abc.", "")
    paths = "a path or a DataFrame" if is_data else "a path"
    return paths if "PathLike" in text else f"of the type {text}"
