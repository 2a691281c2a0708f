"""Writes and reads a run's metrics.jsonl and samples.jsonl."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from surefit.checkpoint.atomic import cannot_write, write_text
from surefit.core.events import Evaluated, Event, Rewarded, Stepped
from surefit.data.run_files import RunFiles

SIDES = ("base", "run")  # the model before training, and after it
Line = dict[str, Any]


class MetricsLog:
    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self.path = files.folder / "metrics.jsonl"
        self.samples_path = files.folder / "samples.jsonl"

    def record(self, event: Event) -> None:
        if isinstance(event, Stepped | Evaluated):
            metrics = {name: value if math.isfinite(value) else None for name, value in event.metrics.items()}
            _append(self.path, {"step": event.step} | metrics)
        elif isinstance(event, Rewarded):
            _append(self.samples_path, asdict(event))

    def rewind(self, step: int, evaluated: int | None) -> None:
        """Drop the lines after `step`, and its evaluation too unless the checkpoint was saved after that."""
        _keep_lines(self.path, lambda line: line["step"] <= step - ("loss" not in line and evaluated != step))
        if self._files.owns(self.samples_path):
            _keep_lines(self.samples_path, lambda line: line["step"] <= step)

    def lines(self) -> list[Line]:
        return read_lines(self.path)

    def steps(self) -> list[Line]:
        return [line for line in self.lines() if "loss" in line]

    def held_out(self, exported_step: int | None) -> dict[str, dict[str, float]]:
        """Return each held-out metric for the "base" at step 0, and for the "run" as exported or last evaluated."""
        evaluations = [line for line in self.lines() if "loss" not in line]
        last = evaluations[-1]["step"] if exported_step is None and evaluations else exported_step
        scores: dict[str, dict[str, float]] = {}
        for side, step in zip(SIDES, (0, last or None), strict=True):
            for name, value in (item for line in evaluations if line["step"] == step for item in line.items()):
                if name.startswith("eval_") and value is not None:
                    scores.setdefault(name.removeprefix("eval_"), {})[side] = value
        return scores


def read_lines(path: Path) -> list[Line]:
    """Read a JSON Lines file, skipping any line that is still being written or that a kill cut short."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines


def _append(path: Path, line: Line) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
    except OSError as error:
        raise cannot_write(path, error) from error


def _keep_lines(path: Path, is_kept: Callable[[Line], bool]) -> None:
    write_text(path, "".join(json.dumps(line) + "\n" for line in read_lines(path) if is_kept(line)))
