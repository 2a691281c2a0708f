"""What the public functions return."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from surefit.core.diagnoses import size


@dataclass(frozen=True)
class Summary:
    """What `surefit.train` returns for a run that is done. The same, and more, is in `summary.json`."""

    status: str
    step: int
    output: Path
    eval_loss: float | None  # the held-out loss of the exported model
    outcome: dict[str, Any] | None = None  # the verdict and its findings, if the run has held-out rows

    @property
    def model(self) -> Path:
        return self.output / "model"


@dataclass(frozen=True)
class Plan:
    """What `surefit.check` returns for a run that would train. Sizes are in bytes."""

    steps: int  # how many are left to train
    tokens: int
    layout: str
    memory: dict[str, int]  # at the peak, on each rank's device, by part
    host_memory: dict[str, int]  # on each machine; empty where the device is the host
    capacity: int  # the memory of one device
    # These three come from the rehearsal.
    seconds: float | None = None
    rehearsed_memory: int | None = None
    disk: int | None = None

    def __str__(self) -> str:
        def parts(sizes: dict[str, int]) -> str:
            return ", ".join(f"{name} {size(count)}" for name, count in sizes.items() if count)

        if not self.steps:
            return "plan: no steps are left"
        lines = {
            "plan": f"{self.steps:,} steps, {self.tokens:,} tokens, on {self.layout}",
            "memory": f"{size(sum(self.memory.values()))} of {size(self.capacity)} a rank ({parts(self.memory)})"
            + (f"; the peak through the rehearsal was {size(self.rehearsed_memory)}" if self.rehearsed_memory else ""),
            "host memory": self.host_memory and f"{size(sum(self.host_memory.values()))} ({parts(self.host_memory)})",
            "disk": self.disk and size(self.disk),
            "time": self.seconds and f"about {timedelta(seconds=round(self.seconds))}, besides evaluating and saving",
        }
        return "\n".join(f"{name}: {text}" for name, text in lines.items() if text)


NOTHING_LEFT = Plan(0, 0, "", {}, {}, 0)  # the plan of a run that is done
