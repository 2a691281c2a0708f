"""Ranks live in sessions of their own, so what befalls the supervisor has to be passed on to them."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from surefit.launcher import child_processes
from surefit.launcher.rank_process import Watched

# Waits in the background for a line, and acts if the pipe closes without one.
REAPER = """
exec 3<&0; folder=$1 python=$2 program=$3; shift 3
{ read -r _ <&3 || { kill -s KILL -- "$@"; "$python" -P "$program" "$folder"; rm -r -- "$folder"; }; } &
"""


@contextmanager
def reaped_if_we_die(ranks: list[Watched], folder: str) -> Iterator[None]:
    """The ranks, with all that they started."""
    groups = [f"-{rank.sighting.pid}" for rank in ranks]
    quiet = subprocess.DEVNULL
    command = ["/bin/sh", "-c", REAPER, "reaper", folder, sys.executable, child_processes.__file__, *groups]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    reaper.wait()
    try:
        yield
    finally:
        reaper.communicate(b"\n")


@contextmanager
def suspended_with_us(ranks: list[Watched]) -> Iterator[None]:
    """For Ctrl-Z."""

    def suspend(*_: object) -> None:
        for rank in ranks:
            rank.signal(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for rank in ranks:
            rank.signal(signal.SIGCONT)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, earlier)
