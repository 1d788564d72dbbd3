"""Lists the files of a DICOMDIR, the index of a disc or of an export from a PACS (PS3.10)."""

from functools import cache
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.files import opened


def is_dicomdir(path: Path) -> bool:
    return _plain(path.name) == "DICOMDIR" and not path.is_dir()


def _plain(name: str) -> str:
    """Some systems show a disc's names in lower case, or with ISO 9660's version number."""
    return name.upper().removesuffix(";1").removesuffix(".")


def listed_files(path: Path) -> tuple[list[Path], list[str]]:
    """Returns the listed files that exist, and the names of those that do not."""

    @cache
    def entries(folder: Path) -> dict[str, Path]:
        return {_plain(entry.name): entry for entry in folder.glob("*")}

    with opened(path, pixels=False) as dataset:
        records = dataset.get("DirectoryRecordSequence") or ()
        ids = [record.get("ReferencedFileID") for record in records]
    found, missing = [], []
    for parts in (np.ravel(file_id).tolist() for file_id in ids if file_id):
        # Only a folder's own entries are followed, so no record can lead out of the export.
        file: Path | None = path.parent
        for part in "/".join(parts).split("/"):
            file = file and entries(file).get(_plain(part))
        if file:
            found.append(file)
        else:
            missing.append("/".join(parts))
    if not found:
        problem = f"lists files that are not beside it, such as {missing[0]}" if missing else ""
        raise UnusableFile(
            path, f"{problem or 'lists no files'}. Give the folder that holds the images."
        )
    return sorted({*found}), missing
