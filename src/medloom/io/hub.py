"""Finds a pretrained model's files in a local folder or on the Hugging Face Hub."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from medloom.core.errors import UserError
from medloom.io.files import absolute


class DownloadFailed(UserError):
    pass


def find(source: str, names: Sequence[str]) -> Path | None:
    """Returns the first of the named files that the model has."""
    folder = folder_of(source, names, only_first=True)
    return next((folder / name for name in names if (folder / name).is_file()), None)


def fetch(source: str, names: Sequence[str]) -> Path:
    if file := find(source, names):
        return file
    raise UserError(f"{source} has no {' or '.join(names)}. Give a complete model.")


def folder_of(source: str, names: Sequence[str], only_first: bool = False) -> Path:
    """Returns a local folder that contains whichever of the named files the model has."""
    if (folder := absolute(source)).is_dir():
        return folder
    return download(source, names, f"{source} is not a folder, and", only_first)


def download(
    name: str, files: Sequence[str], subject: str | None = None, only_first: bool = False
) -> Path:
    """Downloads those of the files that exist. `name` is OWNER/NAME or OWNER/NAME@REVISION.

    They are asked for one by one, since a mirror of the Hub may not list a repository's files.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    from huggingface_hub.utils import validate_repo_id

    (repository, _, revision), subject = name.partition("@"), subject or name
    try:
        validate_repo_id(repository)
    except ValueError:
        raise UserError(f"{subject} is not a valid name on the Hugging Face Hub.") from None
    folder, unreachable = None, None
    with downloading(subject, "Or download the model elsewhere, and give its folder."):
        for file in files:
            try:
                folder = Path(hf_hub_download(repository, file, revision=revision or None)).parent
            except LocalEntryNotFoundError as error:  # offline, a missing file looks the same
                unreachable = error
            except EntryNotFoundError:
                pass
            if folder:
                revision = folder.name  # the commit, so that all files come from one
                if only_first:
                    break
        if unreachable and not folder:
            raise unreachable
    return folder or Path(os.devnull)


@contextmanager
def downloading(subject: str, advice: str) -> Iterator[None]:
    """Turns off the client's telemetry and progress bars, and explains a failed download."""
    from huggingface_hub import constants
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        with disable_progress_bars():
            yield
    except GatedRepoError:
        raise DownloadFailed(
            f"{subject} is gated on the Hugging Face Hub. Request access on its page there, and "
            "log in with `hf auth login`, or set HF_TOKEN."
        ) from None
    except Exception as error:  # a cut connection raises the errors of httpx, or of Xet
        raise DownloadFailed(
            f"{subject} cannot be fetched from the Hugging Face Hub ({first_line(error)})\n"
            f"Check the name and the connection, and try again. {advice}"
        ) from None


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
