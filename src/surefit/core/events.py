"""What the parts of a run announce. Parts emit; only listeners print or write."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Note:
    """A line for the user."""

    text: str
    warning: bool = False
    code: str = ""  # of the diagnosis that this warning stands for


@dataclass(frozen=True)
class Shown:
    """An example as the model sees it."""

    heading: str
    pieces: list[tuple[str, bool]]  # text, and whether it is supervised


@dataclass(frozen=True)
class Working:
    """Progress inside a long phase other than a step."""

    phase: str
    done: int
    total: int | None = None


@dataclass(frozen=True)
class Started:
    """The checks have passed."""

    step: int  # steps already taken
    total: int


@dataclass(frozen=True)
class Stepped:
    """The metrics are those of metrics.jsonl."""

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Sampled:
    when: str
    prompt: str
    answer: str


@dataclass(frozen=True)
class Rewarded:
    """An answer that a step learned from."""

    step: int
    prompt: str | list[dict[str, Any]]  # text, or messages
    answer: str
    reward: float
    parts: dict[str, float]  # what each of several rewards gave


@dataclass(frozen=True)
class Saved:
    path: Path


@dataclass(frozen=True)
class Profiled:
    """Each list is by rank."""

    step: int
    seconds: list[dict[str, float]]  # by phase, since the last such event
    peak_memory: list[int]


Event = Note | Shown | Working | Started | Stepped | Evaluated | Sampled | Rewarded | Saved | Profiled
Emit = Callable[[Event], None]


def to_all(*listeners: Emit) -> Emit:
    def emit(event: Event) -> None:
        for listener in listeners:
            listener(event)

    return emit
