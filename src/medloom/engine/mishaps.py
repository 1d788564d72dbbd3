"""Plain words for what the machine does to a run."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from medloom.core.errors import RunStopped
from medloom.io.files import shown


@contextmanager
def explaining_mishaps(run: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Libraries wrap these in errors of their own, but keep the words.
        words = " ".join(map(str, _with_causes(error)))
        for number in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(number) in words:
                raise OSError(
                    number,
                    f"{os.strerror(number)}, in {shown(run)}. Any checkpoint from before is kept: "
                    "make room, and run the same command to go on.",
                ) from None
        if "DataLoader worker (pid" in words:
            raise RunStopped(
                "a process that loads samples was killed, as Linux does when memory runs out. "
                "Run the same command to go on, perhaps with fewer: --set workers=N."
            ) from None
        raise


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
