"""The temporary folder in which an export is built. If an export is killed, the next one removes its folder."""

import glob
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from surefit.checkpoint.atomic import SCRATCH
from surefit.core.diagnoses import Interrupted

PREFIX = ".export-"
LOCK = "in-use.lock"


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    with (
        _signals_as_exceptions(),
        tempfile.TemporaryDirectory(SCRATCH, PREFIX, parent) as name,
        FileLock(Path(name, LOCK)),
    ):
        yield Path(name)


def remove_abandoned(parent: Path) -> None:
    """A lock ends with its process, so a folder whose lock is free belongs to no export."""
    for folder in parent.glob(f"{PREFIX}*{glob.escape(SCRATCH)}"):
        if not folder.is_symlink() and (folder / LOCK).is_file():
            with suppress(OSError):  # it is in use, or belongs to another user
                with FileLock(folder / LOCK, timeout=0):
                    pass
                shutil.rmtree(folder)


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield
