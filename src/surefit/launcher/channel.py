"""A rank reports to its supervisor through files in a private folder on their machine."""

import json
import mmap
import struct
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from surefit.core.events import Event, Saved

EVENT_TYPES = {kind.__name__: kind for kind in get_args(Event)}
JOB_FILE = "job.json"
PROGRESS = struct.Struct("q?16sq8192s")  # It packs the step, begun, phase, answers and oom_remedy of `liveness`.
WRAPPER_FUNCTIONS = ("_call_impl", "_wrapped_call_impl", "decorate_context")


@dataclass(frozen=True)
class Channel:
    folder: Path
    rank: int

    @property
    def pipe(self) -> Path:
        """This named pipe carries events, heartbeats and the rank's result as lines of JSON."""
        return self.folder / f"{self.rank}.pipe"

    @property
    def stack_dump(self) -> Path:
        """A signal makes the rank write its stacks to this file, even while a call holds the GIL."""
        return self.folder / f"{self.rank}.stacks"

    def open_progress(self) -> mmap.mmap:
        """Map shared memory, which gives the exact phase of a rank that freezes or dies between two heartbeats."""
        with (self.folder / f"{self.rank}.progress").open("a+b") as file:
            file.truncate(PROGRESS.size)
            return mmap.mmap(file.fileno(), PROGRESS.size)


def encode(message: Any) -> bytes:
    """Return the line of JSON for an event, a `RunResult`, or a heartbeat, which is a dict."""
    kind, values = ("heartbeat", message) if isinstance(message, dict) else (type(message).__name__, asdict(message))
    return json.dumps([kind, values], default=str).encode() + b"\n"


def decode_event(kind: str, values: dict[str, Any]) -> Event:
    return Saved(Path(values["path"])) if kind == "Saved" else EVENT_TYPES[kind](**values)


def format_stack(frames: Iterable[tuple[str, int | str, str]]) -> list[str]:
    """Format (file, line, function) triples, without wrappers' frames and without the path to site-packages."""
    return [
        f"{file.rpartition('-packages/')[2]}:{line} in {function}"
        for file, line, function in frames
        if not file.startswith("<frozen") and function not in WRAPPER_FUNCTIONS
    ]
