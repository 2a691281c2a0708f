"""Where this process is, and whether it is getting anywhere. The watchdog reads it from another thread."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STEP_PHASES = ("forward", "backward", "update")
OPENING_PHASES = ("imports", "rendezvous", "tokenizing", "loading", "compiling")
# Under `stall_seconds: auto`. With the time that a verdict takes, these keep within two minutes or ten steps.
LEAST_PATIENCE = 100.0
PACES = 8
UNMEASURED_PATIENCE = 300.0
RENDEZVOUS_PATIENCE = 600.0  # someone may be starting the other machines by hand


class Liveness:
    def __init__(self) -> None:
        self.on_move: Callable[[], None] = lambda: None  # to another phase or step
        self.has_peers = False
        self.reset()

    def reset(self) -> None:
        self.phase = "imports"
        self.step = 0  # steps that are complete
        self.begun = False
        self.ticks = 0
        self.waiting_for = ""
        self.answers = 0  # how many a reward function is scoring now
        self.oom_remedy = ""  # JSON: the micro-batch that is running, and the remedy if it takes too much memory
        self._ticked = time.monotonic()
        self._gap = 0.0  # the longest between two ticks, since this phase was entered
        self._gaps: dict[str, float] = {}
        self._step_seconds: deque[float] = deque(maxlen=9)
        self._usual_step: float | None = None
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._charged = time.monotonic()

    def tick(self) -> None:
        """Some work was completed."""
        now = time.monotonic()
        if self.begun and not self.waiting_for:
            self._gap = max(self._gap, now - self._ticked)
        self._ticked = now
        self.ticks += 1

    def enter(self, phase: str) -> None:
        self.tick()
        if phase != self.phase:
            self._charge()
            if self.begun:
                self._gaps[self.phase] = max(self._gap, self._gaps.get(self.phase, 0.0))
            self.phase, self._gap = phase, 0.0
        self.on_move()

    def stepped(self, step: int, seconds: float) -> None:
        self.step = step
        self._step_seconds.append(seconds)
        self._usual_step = statistics.median_low(self._step_seconds)
        self.on_move()

    @contextmanager
    def waiting(self, reason: str) -> Iterator[None]:
        """For other ranks, so that the wait is not held against this one."""
        self._charge()
        self.waiting_for = reason
        try:
            yield
            self.tick()
        finally:
            self._charge()
            self.waiting_for = ""

    @contextmanager
    def rewarding(self, answers: int) -> Iterator[None]:
        """Mark a call of a reward function, which an interrupt may cut short."""
        try:
            self.answers = answers
            self.on_move()
            yield
        finally:
            self.answers = 0
            self.on_move()

    def take_seconds(self) -> dict[str, float]:
        """By phase, since the last call."""
        self._charge()
        spent = {phase: round(seconds, 4) for phase, seconds in self._spent.items()}
        self._spent.clear()
        return spent

    def _charge(self) -> None:
        now, is_check = time.monotonic(), not self.begun and self.phase not in OPENING_PHASES
        self._spent["waiting" if self.waiting_for else "checks" if is_check else self.phase] += now - self._charged
        self._charged = now

    def patience(self) -> float:
        """How many seconds without a tick make a stall, at the pace that this phase has shown."""
        pace = self._usual_step if self.phase in STEP_PHASES else self._gaps.get(self.phase)
        if self.phase == "rendezvous":
            return RENDEZVOUS_PATIENCE
        if pace is None or self.phase == "loading":
            return UNMEASURED_PATIENCE
        return max(LEAST_PATIENCE, PACES * pace)


liveness = Liveness()
