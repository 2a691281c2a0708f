"""What is known of one rank."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from surefit.core.liveness import STEP_PHASES, UNMEASURED_PATIENCE
from surefit.training.result import RunResult

Condition = Literal[
    "running",
    "silent",  # alive, with its interpreter held by one call
    "frozen",  # by a signal or a debugger
    "exited",
    "unreachable",  # its supervisor has stopped reporting
    "gone",  # its supervisor is dead
]


@dataclass
class Sighting:
    rank: int
    host: str
    pid: int
    condition: Condition = "running"
    phase: str = "imports"
    step: int = 0  # steps that are complete
    begun: bool = False
    advances: int = 0  # changes whenever the rank gets somewhere
    patience: float = UNMEASURED_PATIENCE
    collectives: int = 0  # how many it has entered
    waiting_for: str = ""
    stack: list[str] = field(default_factory=list)  # innermost last
    company: list[int] = field(default_factory=list)  # the pid of every rank, once they have met
    answers: int = 0  # how many a reward function is scoring
    memory: int = 0
    killed_for_memory: bool = False  # by the kernel
    oom_remedy: dict[str, Any] = field(default_factory=dict)  # if so: `at` which micro-batch, and the `remedy`
    exit_code: int | None = None
    ending: RunResult | None = None  # as the rank itself reported it

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        return replace(cls(**values), ending=values["ending"] and RunResult(**values["ending"]))

    def disowns(self, other: Self) -> bool:
        """Whether the other belongs to a second launch on the same output."""
        return bool(self.company) and self.company[other.rank : other.rank + 1] != [other.pid]

    @property
    def place(self) -> str:
        if self.phase in STEP_PHASES:
            return f"{self.phase} of step {self.step + 1}" if self.begun else f"{self.phase} of the rehearsal"
        return f"{self.phase} after step {self.step}" if self.step else f"{self.phase}, before step 1"
