"""Finds a pretrained model's files in a local folder or on the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from medloom.core.errors import UserError
from medloom.io.files import absolute


class DownloadFailed(UserError):
    pass


def fetch(source: str, names: Sequence[str]) -> Path:
    """Returns the first of the named files that the model has."""
    for name in names:
        if (file := folder_of(source, [name]) / name).is_file():
            return file
    raise UserError(f"{source} has no {' or '.join(names)}. Give a complete model.")


def folder_of(source: str, names: Sequence[str]) -> Path:
    """Returns a local folder that contains whichever of the named files the model has."""
    if (folder := absolute(source)).is_dir():
        return folder
    return download(source, names, f"{source} is not a folder, and")


def download(name: str, files: Sequence[str], subject: str | None = None) -> Path:
    """Downloads only the given files. `name` is OWNER/NAME, optionally followed by @REVISION."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, validate_repo_id

    (repository, _, revision), subject = name.partition("@"), subject or name
    try:
        validate_repo_id(repository)
    except ValueError:
        raise UserError(f"{subject} is not a valid name on the Hugging Face Hub.") from None
    try:
        with disable_progress_bars():
            return Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=[*files])
            )
    except OSError as error:
        raise DownloadFailed(
            f"{subject} cannot be fetched from the Hugging Face Hub "
            f"({str(error).strip().splitlines()[0]})\nCheck the name and the connection, or "
            "download the model elsewhere and give its folder."
        ) from None
