"""The versions that a run records, because they may change its numbers."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path

from medloom.core.version import __version__

LIBRARIES = ("torch", "numpy", "timm", "transformers")
CLONE = Path(__file__).parents[3]
"""The root of the clone, if medloom runs from one."""


def versions() -> dict[str, str]:
    libraries = {library: metadata.version(library) for library in LIBRARIES}
    return {"medloom": __version__, "python": platform.python_version()} | libraries


def git_commit(clone: Path = CLONE) -> str | None:
    """Returns the commit, with `-dirty` after it if a tracked file has changed."""
    if not ((clone / ".git").exists() and (clone / "src" / "medloom").is_dir()):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=clone, stderr=subprocess.PIPE, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
