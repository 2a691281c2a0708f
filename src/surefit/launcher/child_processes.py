"""Kills the processes that the ranks have started, including sandboxes and daemons that left their process groups.

Such a process is recognised by a variable that it inherits or, if its environment was cleared, by having been seen
under a rank. This file is run as a script if the supervisor is killed, so it imports nothing from surefit.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MARKER_VARIABLE = "SUREFIT_RANK_FOLDER"
MAX_KILL_ROUNDS = 20  # A process may start another while it is being killed.
# This waits in the background for a line, and cleans up if the pipe closes without one.
REAPER = """
exec 3<&0; folder=$1 python=$2 program=$3; shift 3
{ read -r _ <&3 || { kill -s KILL -- "$@"; "$python" -P "$program" "$folder"; rm -r -- "$folder"; }; } &
"""


@contextmanager
def reap_on_parent_death(pids: list[int], folder: Path) -> Iterator[None]:
    """If this process is killed inside the block, kill these ranks and their descendants, and remove `folder`."""
    command = ["/bin/sh", "-c", REAPER, "reaper", str(folder), sys.executable, __file__, *(f"-{pid}" for pid in pids)]
    null = subprocess.DEVNULL
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True)
    reaper.wait()
    try:
        yield
    finally:
        reaper.communicate(b"\n")


class Descendants:
    """Tracks the descendants of one attempt's ranks, whose private folder is `folder`."""

    def __init__(self, folder: Path) -> None:
        self.ranks: list[psutil.Process] = []
        self._folder = folder
        self._file = folder / "descendants"
        self._seen: set[psutil.Process] = set()

    def refresh(self) -> None:
        """Record what runs under the ranks now, and keep what ran there before and is still alive."""
        seen = {process for process in self._seen if process.is_running()}.union(*map(_children, self.ranks))
        if seen != self._seen:
            self._seen = seen
            partial = self._file.with_suffix(".partial")
            with suppress(OSError):  # On a full disk the list in memory still works, unless this process is killed.
                partial.write_text("\n".join(map(_identity, seen)))
                partial.replace(self._file)

    def kill(self) -> None:
        listed = set(self._file.read_text().splitlines()) if self._file.exists() else set()
        listed.update(map(_identity, self._seen))
        killed: set[psutil.Process] = set()
        for _ in range(MAX_KILL_ROUNDS):
            found = {process for process in psutil.process_iter() if self._is_descendant(process, listed)}
            found = found.union(*map(_children, found))
            if found <= killed:
                return
            for process in found - killed:
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It has exited or changed its user.
                    process.kill()
            killed |= found

    def _is_descendant(self, process: psutil.Process, listed: set[str]) -> bool:
        with suppress(psutil.Error, OSError):  # It has exited, or belongs to another user.
            if _identity(process) in listed:
                return True
            return process.uids().real == os.getuid() and process.environ().get(MARKER_VARIABLE) == str(self._folder)
        return False


def _children(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def _identity(process: psutil.Process) -> str:
    """Return the pid with the start time, because pids are reused."""
    with suppress(psutil.NoSuchProcess):
        return f"{process.pid} {process.create_time()}"
    return "gone"


if __name__ == "__main__":
    Descendants(Path(sys.argv[1])).kill()
