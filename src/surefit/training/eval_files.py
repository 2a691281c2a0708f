"""Stores a run's scores and answers. A result never overwrites one for other rows or another model."""

import json
import os
from itertools import count
from pathlib import Path
from typing import Any

from surefit.checkpoint.atomic import cannot_write, write_recorded
from surefit.data.run_files import SCORES_FILE, RunFiles, content_hash

Result = dict[str, Any]
RENAMED_SCORES = {"answers that end": "stop token rate"}  # files from earlier releases have these names


class ScoreFiles:
    """eval.json has the current model's held-out scores, or else its latest. Other results are named by their step."""

    def __init__(self, files: RunFiles, summary: dict[str, Any]) -> None:
        self._files = files
        self._latest = files.folder / "eval.json"
        step = summary.get("exported_step", 0)
        self._model = {"step": step, "model": _short_digest([step, summary.get("definition")])}

    def current(self) -> list[Result]:
        """Return the results for the exported model, with the run's own measure of the held-out rows first."""
        paths = [self._files.folder / name for name in sorted(self._files.names()) if SCORES_FILE.fullmatch(name)]
        # eval.json sorts last, so it wins over an earlier result on the same rows.
        found = {_rows(each): each for each in map(self._read, paths) if each.get("model") == self._model["model"]}
        return sorted(found.values(), key=lambda each: (not each["held_out"], bool(_rows(each))))

    def save(self, result: Result) -> Path:
        """Add the model's step and digest to the result, write it, and return its path."""
        result |= self._model
        path, earlier = self._latest, self._read(self._latest)
        is_taken = earlier["held_out"] and not result["held_out"] if earlier else os.path.lexists(path)
        if is_taken:
            path = self._place_for(result)
        elif earlier and _subject(earlier) != _subject(result):
            self.archive()
        write_recorded(self._files, path, json.dumps(result, indent=1) + "\n")
        return path

    def save_aside(self, result: Result) -> Path:
        """Write the result of a checkpoint, which is not the run's model, under the name of its step."""
        result |= self._model
        write_recorded(self._files, path := self._place_for(result), json.dumps(result, indent=1) + "\n")
        return path

    def archive(self) -> None:
        """Move eval.json to a name of its own."""
        if earlier := self._read(self._latest):
            write_recorded(self._files, self._place_for(earlier), json.dumps(earlier, indent=1) + "\n")
            try:
                self._latest.unlink()
            except OSError as error:
                raise cannot_write(self._latest, error) from error

    def _read(self, path: Path) -> Result:
        """A result from a format-1 run names no model, and belongs to the exported one."""
        if not self._files.owns(path):
            return {}
        result = self._model | json.loads(path.read_bytes())
        return result | {"scores": {RENAMED_SCORES.get(name, name): each for name, each in result["scores"].items()}}

    def _place_for(self, result: Result) -> Path:
        stem = "-".join(filter(None, [f"eval-step-{result['step']}", _rows(result)]))
        paths = (self._files.folder / f"{stem}{f'-{number}' * bool(number)}.json" for number in count())
        return next(path for path in paths if not os.path.lexists(path) or self._holds(path, _subject(result)))

    def _holds(self, path: Path, subject: tuple[str, str]) -> bool:
        return bool(found := self._read(path)) and _subject(found) == subject


def _subject(result: Result) -> tuple[str, str]:
    return result["model"], _rows(result)


def _rows(result: Result) -> str:
    """Return a short name for what was scored, and how. It is empty for the held-out rows under the run's settings."""
    rows = [] if result["held_out"] else [result["data"], result.get("overrides", [])]
    subject = [*rows, *result.get("options", ())]
    return _short_digest(subject) if subject else ""


def _short_digest(value: Any) -> str:
    return content_hash(json.dumps(value, sort_keys=True).encode())[-8:]
