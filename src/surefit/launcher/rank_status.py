"""Holds what the watchdog knows about one rank."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from surefit.core.liveness import STEP_PHASES, UNMEASURED_STALL_LIMIT
from surefit.training.result import RunResult

Condition = Literal[
    "running",
    "silent",  # It is alive, but one call holds the GIL and so blocks its heartbeat.
    "frozen",  # A signal or a debugger has stopped it.
    "exited",
    "unreachable",  # Its supervisor has stopped reporting.
    "gone",  # Its supervisor is dead.
]


@dataclass
class RankStatus:
    rank: int
    host: str
    pid: int
    condition: Condition = "running"
    phase: str = "imports"
    step: int = 0  # This many steps are complete.
    begun: bool = False  # Training has begun.
    progress: int = 0  # It goes up whenever the rank makes progress.
    stall_limit: float = UNMEASURED_STALL_LIMIT
    collectives: int = 0  # The rank has entered this many.
    waiting_for: str = ""
    stack: list[str] = field(default_factory=list)  # The innermost frame is last.
    world_pids: list[int] = field(default_factory=list)  # It has every rank's pid once they have connected.
    answers: int = 0  # A reward function is scoring this many now.
    memory: int = 0
    oom_killed: bool = False
    oom_remedy: dict[str, Any] = field(default_factory=dict)  # After an OOM kill, it has the keys `at` and `remedy`.
    exit_code: int | None = None
    result: RunResult | None = None  # The rank reports this itself.

    def excludes(self, other: Self) -> bool:
        """Return whether the other rank belongs to a second launch on the same output."""
        return bool(self.world_pids) and self.world_pids[other.rank : other.rank + 1] != [other.pid]

    @property
    def has_failed(self) -> bool:
        return self.result.status != "done" if self.result else self.condition in ("exited", "gone", "unreachable")

    @property
    def lost_link(self) -> bool:
        return bool(self.result and self.result.code == "link-lost")

    @property
    def location(self) -> str:
        if self.phase in STEP_PHASES:
            return f"{self.phase} of step {self.step + 1}" if self.begun else f"{self.phase} of the rehearsal"
        return f"{self.phase} after step {self.step}" if self.step else f"{self.phase}, before step 1"
