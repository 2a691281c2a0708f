"""Tracks this process's phase and progress. The heartbeat reads it from another thread, for the watchdog."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STEP_PHASES = ("forward", "backward", "update")
STARTUP_PHASES = ("imports", "rendezvous", "tokenizing", "loading", "compiling")
# These apply under `stall_seconds: auto`. With them, a stall is reported within two minutes or ten steps.
MIN_STALL_LIMIT = 100.0
STALL_FACTOR = 8
UNMEASURED_STALL_LIMIT = 300.0
RENDEZVOUS_STALL_LIMIT = 600.0  # Someone may be starting the other machines by hand.


class Liveness:
    def __init__(self) -> None:
        self.on_change: Callable[[], None] = lambda: None  # It is called when the phase or the step changes.
        self.has_peers = False
        self.reset()

    def reset(self) -> None:
        self.phase = "imports"
        self.step = 0  # This many steps are complete.
        self.begun = False  # Training has begun.
        self.ticks = 0
        self.waiting_for = ""
        self.answers = 0  # A reward function is scoring this many now.
        self.oom_remedy = ""  # This JSON names the running micro-batch, and the remedy if it runs out of memory.
        self._ticked_at = self._booked_at = time.monotonic()
        self._gap = 0.0  # It is the longest time between two ticks since this phase was entered.
        self._gaps: dict[str, float] = {}
        self._step_seconds: deque[float] = deque(maxlen=9)
        self._median_step: float | None = None
        self._spent: defaultdict[str, float] = defaultdict(float)

    def tick(self) -> None:
        """Record that some work was completed."""
        now = time.monotonic()
        if self.begun and not self.waiting_for:
            self._gap = max(self._gap, now - self._ticked_at)
        self._ticked_at = now
        self.ticks += 1

    def enter(self, phase: str) -> None:
        self.tick()
        if phase != self.phase:
            self._book_time()
            if self.begun:
                self._gaps[self.phase] = max(self._gap, self._gaps.get(self.phase, 0.0))
            self.phase, self._gap = phase, 0.0
        self.on_change()

    def stepped(self, step: int, seconds: float) -> None:
        self.step = step
        self._step_seconds.append(seconds)
        self._median_step = statistics.median_low(self._step_seconds)
        self.on_change()

    @contextmanager
    def waiting(self, reason: str) -> Iterator[None]:
        """Mark a wait for other ranks, so that this rank is not blamed for a stall."""
        self._book_time()
        self.waiting_for = reason
        try:
            yield
            self.tick()
        finally:
            self._book_time()
            self.waiting_for = ""

    @contextmanager
    def rewarding(self, answers: int) -> Iterator[None]:
        """Mark a call of a reward function, which an interrupt may cut short."""
        try:
            self.answers = answers
            self.on_change()
            yield
        finally:
            self.answers = 0
            self.on_change()

    def take_seconds(self) -> dict[str, float]:
        """Return the seconds spent in each phase since the last call."""
        self._book_time()
        spent = {phase: round(seconds, 4) for phase, seconds in self._spent.items()}
        self._spent.clear()
        return spent

    def _book_time(self) -> None:
        now, is_check = time.monotonic(), not self.begun and self.phase not in STARTUP_PHASES
        self._spent["waiting" if self.waiting_for else "checks" if is_check else self.phase] += now - self._booked_at
        self._booked_at = now

    def stall_limit(self) -> float:
        """Return how many seconds without a tick count as a stall, given the pace of this phase so far."""
        pace = self._median_step if self.phase in STEP_PHASES else self._gaps.get(self.phase)
        if self.phase == "rendezvous":
            return RENDEZVOUS_STALL_LIMIT
        if pace is None or self.phase == "loading":
            return UNMEASURED_STALL_LIMIT
        return max(MIN_STALL_LIMIT, STALL_FACTOR * pace)


liveness = Liveness()
