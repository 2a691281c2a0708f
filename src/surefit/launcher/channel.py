"""How a rank reports to its supervisor: files in a private folder on their machine."""

import json
import mmap
import struct
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import Any, get_args

from surefit.core.events import Event, Saved

EVENTS = {kind.__name__: kind for kind in get_args(Event)}
PLACE = struct.Struct("q?16sq8192s")  # the pulse's step, begun, phase, answers and relief


@dataclass(frozen=True)
class Wire:
    folder: Path
    rank: int

    @property
    def job(self) -> Path:
        return self.folder / "job.json"

    @property
    def pipe(self) -> Path:
        """Lines of JSON: events, heartbeats and the ending."""
        return self.folder / f"{self.rank}.pipe"

    @property
    def stacks(self) -> Path:
        """Where a signal makes the rank write its stacks, even while a call holds its interpreter."""
        return self.folder / f"{self.rank}.stacks"

    def place(self) -> mmap.mmap:
        """Shared memory, so that a rank that is frozen or killed between two heartbeats is still placed exactly."""
        with (self.folder / f"{self.rank}.place").open("a+b") as file:
            file.truncate(PLACE.size)
            return mmap.mmap(file.fileno(), PLACE.size)


def encode(message: Any) -> bytes:
    """A dict is a heartbeat."""
    kind, values = ("beat", message) if isinstance(message, dict) else (type(message).__name__, asdict(message))
    return json.dumps([kind, values], default=str).encode() + b"\n"


def event_from(kind: str, values: dict[str, Any]) -> Event:
    return Saved(Path(values["path"])) if kind == "Saved" else EVENTS[kind](**values)


def frame_line(file: str, line: int | str | None, function: str) -> str | None:
    """None for a frame that only passes a call on. A library's file is named from its package."""
    if file.startswith("<frozen") or function in ("_call_impl", "_wrapped_call_impl", "decorate_context"):
        return None
    return f"{file.rpartition('-packages/')[2]}:{line} in {function}"


def stack_lines(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    lines = (frame_line(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    return [line for line in lines if line]
