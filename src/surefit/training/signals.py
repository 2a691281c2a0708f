"""Handles Ctrl-C, SIGTERM and SIGHUP, so that a run saves before it stops."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from surefit.core.diagnoses import Interrupted
from surefit.core.events import Emit, Note
from surefit.core.import_shield import ImportShield
from surefit.core.liveness import liveness

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 0.5  # A second SIGINT within this time is a wrapper passing on the first.
REWARD_GRACE_SECONDS = 5.0  # After a signal, a reward function has this long to return.


@contextmanager
def signal_handlers(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install a handler for the length of the block. Outside the main thread, where Python allows none, do nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)


class SignalHandler:
    """A signal ends the run at once, unless there is work to lose. Then it sets `received`, which the loop checks."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._deferring = False
        self.received = 0
        self._received_at = 0.0
        self._shield = ImportShield()
        self._uninstalled = threading.Event()
        self._resend_lock = threading.Lock()

    @contextmanager
    def handled(self) -> Iterator[None]:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        with signal_handlers([n for n in STOP_SIGNALS if not (under_nohup and n == signal.SIGHUP)], self._handle):
            self._uninstalled.clear()
            try:
                yield
            finally:
                with self._resend_lock:
                    self._uninstalled.set()

    @contextmanager
    def recording_only(self) -> Iterator[None]:
        """Inside the block, a signal only sets `received`."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal back until the block ends, and then raise `Interrupted`."""
        with self.recording_only():
            yield
        if self.received:
            raise Interrupted(self.received, between_steps=True)

    def ask_to_stop(self) -> None:
        """Make the run save and stop after this step, as SIGTERM does."""
        self.received = self.received or signal.SIGTERM

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C stops at once. A second SIGTERM does not, because schedulers repeat it.
        is_forced = self.received and number == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS
        if not self._deferring and self._shield.postpones(number, frame):
            return
        if is_forced or not self._deferring:
            raise Interrupted(number)
        if self.received and liveness.answers and time.monotonic() - self._received_at >= REWARD_GRACE_SECONDS:
            raise Interrupted(self.received, between_steps=True)  # Rewards come before a step's update.
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
            name, more = signal.Signals(number).name, "Run the same command to resume, or press Ctrl-C to stop now"
            note = Note(f"received {name}: saving a checkpoint, then stopping. {more}")
            threading.Thread(target=self._emit, args=(note,)).start()  # The signal may have interrupted a write.
            threading.Thread(target=self._resend_during_reward, daemon=True).start()

    def _resend_during_reward(self) -> None:
        """Run the handler again while a reward function is running, since it might never return."""
        seconds = REWARD_GRACE_SECONDS
        while not self._uninstalled.wait(seconds):
            seconds = 0.5
            with self._resend_lock:
                if liveness.answers and not self._uninstalled.is_set():
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
