"""Writes events.jsonl, from which the report takes a run's examples, warnings, sample answers and timings."""

import json
from dataclasses import asdict
from pathlib import Path

from surefit.core.diagnoses import describe
from surefit.core.events import Emit, Event, Note, Profiled, Sampled, Shown, Started


class EventLog:
    """Buffers events until training starts, so that a run that is refused changes no file."""

    def __init__(self, path: Path, emit: Emit) -> None:
        self._path = path
        self._emit = emit
        self._held: list[str] = []
        self._is_open = False
        self._mode = "a"

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started) and not self._is_open:
            self._is_open, self._mode = True, "a" if event.step else "w"
            self._held[:0] = [""] * bool(event.step)  # a kill may have cut the last line short
        if isinstance(event, Started | Shown | Sampled | Profiled) or (isinstance(event, Note) and event.warning):
            self._held.append(json.dumps({"event": type(event).__name__} | asdict(event)))
        if self._is_open and self._held:
            self._write()

    def _write(self) -> None:
        try:
            with self._path.open(self._mode, encoding="utf-8") as file:
                file.write("".join(line + "\n" for line in self._held))
            self._held, self._mode = [], "a"
        except OSError as error:
            self._is_open = False
            self._emit(Note(f"cannot write {self._path}, so it will lack later events: {describe(error)}", True))
