"""The errors that reach a user without a traceback, and help with their wording."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec

MOST_LISTED = 10
MOST_OFFERED = 100


class UserError(Exception):
    """A mistake in the call or the input. The message names the cause and the remedy."""


class RunStopped(Exception):
    """Training ended before its last step. The message says why, and how to go on."""


class ProcessLost(RunStopped):
    """Only the echo of another process's failure."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name or, if none is near, all of a few."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if 0 < len(names) <= MOST_OFFERED else ""


def listing(lines: Sequence[str]) -> str:
    """Indented lines under a message, cut short so that the remedy stays on the screen."""
    shown = [f"  {line}" for line in lines[:MOST_LISTED]]
    if len(lines) > MOST_LISTED:
        shown.append(f"  ... and {len(lines) - MOST_LISTED} more")
    return "\n".join(shown)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


MODULES = {"onnx": ("onnx", "onnxruntime", "onnxscript")}


def require_extra(extra: str, purpose: str) -> None:
    if missing := [name for name in MODULES[extra] if find_spec(name) is None]:
        raise UserError(
            f"{purpose} needs the extra `{extra}`, medloom[{extra}]. "
            f"Add it with: pip install {' '.join(missing)}"
        )
