"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from surefit.diagnoses import Interrupted
from surefit.events import Emit, Note

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """A signal ends the run at once, except while there is work to lose: then the loop asks for it."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._deferring = False
        self._received: int | None = None

    @contextmanager
    def handled(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._handle) for number in SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self.check()

    def check(self) -> None:
        if self._received:
            self._emit(Note(f"received {signal.Signals(self._received).name}"))
            raise Interrupted(self._received, between_steps=True)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Schedulers repeat SIGTERM, and that must not cut the save short. A second Ctrl-C means now.
        insists = number == signal.SIGINT and self._received == number
        self._received = number
        if insists or not self._deferring:
            raise Interrupted(number)
