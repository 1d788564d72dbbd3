"""The errors that reach a user without a traceback, and helpers that word their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec

MAX_LISTED = 10
MAX_CHOICES = 100


class UserError(Exception):
    """A mistake in the call or the input. The message names the cause and the remedy."""


class RunStopped(Exception):
    """Training ended before its last step. The message says why, and how to resume."""


class ProcessLost(RunStopped):
    """Raised in a process that lost contact with another one, whose own error is the cause."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Suggests the closest valid name or, if none is close, lists them unless they are many."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if 0 < len(names) <= MAX_CHOICES else ""


def listing(lines: Sequence[str]) -> str:
    """Indents the lines of a message, and truncates them so that the remedy stays visible."""
    shown = [f"  {line}" for line in lines[:MAX_LISTED]]
    if len(lines) > MAX_LISTED:
        shown.append(f"  ... and {len(lines) - MAX_LISTED} more")
    return "\n".join(shown)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


MODULES_BY_EXTRA = {"onnx": ("onnx", "onnxruntime", "onnxscript")}


def require_extra(extra: str, purpose: str) -> None:
    if missing := [
        name for name in MODULES_BY_EXTRA.get(extra, [extra]) if find_spec(name) is None
    ]:
        raise UserError(
            f"{purpose} needs the extra `{extra}`, medloom[{extra}]. "
            f"Add it with: pip install {' '.join(missing)}"
        )
