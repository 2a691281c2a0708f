"""Postpones a signal during an import, since an interrupted import raises some other error or loses the signal."""

import _thread
import os
import time
from types import FrameType

SECONDS_BETWEEN_TRIES = 0.05
MAX_TRIES = 100  # The import itself may hang.


class ImportShield:
    _tries = 0

    def postpones(self, number: int, frame: FrameType | None) -> bool:
        """Return whether the handler should do nothing now. If so, the signal will come again shortly."""
        if self._tries >= MAX_TRIES or not _is_importing(frame):
            self._tries = 0
            return False
        self._tries += 1
        _thread.start_new_thread(_send_again, (number,))  # `threading` takes locks that the main thread may hold.
        return True


def _send_again(number: int) -> None:
    time.sleep(SECONDS_BETWEEN_TRIES)
    os.kill(os.getpid(), number)


def _is_importing(frame: FrameType | None) -> bool:
    """Count only an import that surefit has started, since a user's module may train while it is imported."""
    importing = False
    while frame:
        importing |= frame.f_code.co_filename.startswith("<frozen importlib")
        if importing and frame.f_globals.get("__name__", "").startswith("surefit."):
            return True
        frame = frame.f_back
    return False
