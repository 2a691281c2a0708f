"""Ctrl-C, SIGTERM, and the hangup of a terminal."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from surefit.core.diagnoses import Interrupted
from surefit.core.events import Emit, Note
from surefit.core.import_shield import ImportShield
from surefit.core.liveness import liveness

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 0.5
REWARD_GRACE_SECONDS = 5.0  # after a signal, a reward function has this long to return


class SignalHandler:
    """A signal ends the run at once, except while there is work to lose: then the loop asks for it."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._deferring = False
        self.received = 0
        self._received_at = 0.0
        self._shield = ImportShield()
        self._left = threading.Event()  # set once our handlers are gone
        self._reminding = threading.Lock()

    @contextmanager
    def handled(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        wanted = [number for number in SIGNALS if in_main_thread and not (under_nohup and number == signal.SIGHUP)]
        earlier = {number: signal.signal(number, self._handle) for number in wanted}
        self._left.clear()
        try:
            yield
        finally:
            with self._reminding:
                self._left.set()
            for number, handler in earlier.items():
                signal.signal(number, handler)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """A signal only sets `received`."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        with self.noted():
            yield
        if self.received:
            raise Interrupted(self.received, between_steps=True)

    def ask_to_stop(self) -> None:
        """As SIGTERM does between steps."""
        self.received = self.received or signal.SIGTERM

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C means now. Schedulers repeat SIGTERM, and wrappers pass on a Ctrl-C that we got too.
        insists = self.received and number == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS
        if not self._deferring and self._shield.postpones(number, frame):
            return
        if insists or not self._deferring:
            raise Interrupted(number)
        if self.received and liveness.answers and time.monotonic() - self._received_at >= REWARD_GRACE_SECONDS:
            raise Interrupted(self.received, between_steps=True)  # rewards come before a step's update
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
            name, more = signal.Signals(number).name, "The same command resumes; a further Ctrl-C stops at once"
            note = Note(f"received {name}: saving what is trained, then stopping. {more}")
            threading.Thread(target=self._emit, args=(note,)).start()  # the signal may have cut into a write
            threading.Thread(target=self._remind, daemon=True).start()

    def _remind(self) -> None:
        """Run the handler again while a reward function is running, since it might never return."""
        seconds = REWARD_GRACE_SECONDS
        while not self._left.wait(seconds):
            seconds = 0.5
            with self._reminding:
                if liveness.answers and not self._left.is_set():
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
