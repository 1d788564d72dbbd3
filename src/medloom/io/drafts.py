"""Writes a set of new files, such as an exported model, and replaces nothing.

The files are written to a hidden draft folder, and copied into place once all are complete. A call
that is killed leaves its draft, by which the next call recognises the files that it had copied.
"""

import filecmp
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from medloom.core.seeds import stable_hash
from medloom.io.files import PARTIAL, UnusableFile, check_writable, creating, replacing


class NewFiles:
    def __init__(self, folder: Path, names: Sequence[str] = ()) -> None:
        """Refuses an occupied target at once. Without `names`, the folder must be new or empty."""
        check_writable(folder)
        self._folder, self._prefix = folder, f"{PARTIAL}{stable_hash(repr([*names])):016x}-"
        self._old_drafts = [*folder.glob(f"{self._prefix}*")]
        self.files: list[Path] = []
        """The files and folders that were written directly into the folder."""
        for target in [folder / name for name in names] or folder.glob("[!.]*"):
            if not self._is_free(target):
                remedy = "another" if names else "a new or empty folder for"
                raise UnusableFile(
                    target if names else folder, f"exists already. Choose {remedy} --out."
                )

    def _is_free(self, target: Path) -> bool:
        """Returns whether there is nothing at `target`, or only what a killed call left."""
        if not os.path.lexists(target):
            return True
        if target.is_dir():
            return not target.suffix and all(map(self._is_free, target.glob("[!.]*")))
        twins = [draft / target.relative_to(self._folder) for draft in self._old_drafts]
        return target.is_file() and any(
            twin.is_file() and filecmp.cmp(twin, target, shallow=False) for twin in twins
        )

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yields the folder to write to. After an error, nothing is left of this call."""
        folder = self._folder
        with creating(folder), TemporaryDirectory(prefix=self._prefix, dir=folder) as name:
            yield (draft := Path(name))
            files = sorted(filter(Path.is_file, draft.rglob("*")))
            targets = {file: folder / file.relative_to(draft) for file in files}
            if taken := [target for target in targets.values() if not self._is_free(target)]:
                raise UnusableFile(taken[0], "has appeared meanwhile. Choose another --out.")
            try:
                # A `config.json` marks a folder as a whole model, so it comes last.
                for file in sorted(files, key=lambda file: file.name == "config.json"):
                    with replacing(targets[file]) as partial:
                        shutil.copyfile(file, partial)
            except BaseException:  # a full disk, or Ctrl-C
                for target in targets.values():
                    target.unlink(missing_ok=True)
                raise
            self.files = [folder / path.name for path in sorted(draft.iterdir())]
        for old_draft in self._old_drafts:
            shutil.rmtree(old_draft, ignore_errors=True)
