"""Ends what the ranks have started, also outside their process groups: sandboxes and daemons make their own.

Such a process is known by a variable that it inherits or, if its environment was cleared, by having been seen under
a rank. This file is run as a program if the supervisor is killed, so it imports nothing of surefit.
"""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

VARIABLE = "SUREFIT_RANK_FOLDER"
MOST_ROUNDS = 20  # one that is being ended may have started another


class Descendants:
    """`folder` is the private folder of one attempt's ranks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "descendants"
        self._seen: set[psutil.Process] = set()

    def note(self, ranks: Iterable[psutil.Process]) -> None:
        """Record what runs under the ranks now, and keep what ran there before and is still alive."""
        seen = {process for process in self._seen if process.is_running()}
        for rank in ranks:
            seen.update(_children(rank))
        if seen != self._seen:
            self._seen = seen
            partial = self._file.with_suffix(".partial")
            with suppress(OSError):  # on a full disk the list in memory still serves, unless we are killed
                partial.write_text("\n".join(map(_identity, seen)))
                partial.replace(self._file)

    def kill(self) -> None:
        listed = set(self._file.read_text().splitlines()) if self._file.exists() else set()
        listed.update(map(_identity, self._seen))
        killed: set[psutil.Process] = set()
        for _ in range(MOST_ROUNDS):
            found = {process for process in psutil.process_iter() if self._is_ours(process, listed)}
            found |= {child for process in found for child in _children(process)}
            if found <= killed:
                return
            for process in found - killed:
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it has ended, or is another user's by now
                    process.kill()
            killed |= found

    def _is_ours(self, process: psutil.Process, listed: set[str]) -> bool:
        with suppress(psutil.Error, OSError):  # it has ended, or is another user's
            if _identity(process) in listed:
                return True
            return process.uids().real == os.getuid() and process.environ().get(VARIABLE) == str(self._folder)
        return False


def _children(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def _identity(process: psutil.Process) -> str:
    """A pid alone may have been given to another process."""
    with suppress(psutil.NoSuchProcess):
        return f"{process.pid} {process.create_time()}"
    return "gone"


if __name__ == "__main__":
    Descendants(Path(sys.argv[1])).kill()
