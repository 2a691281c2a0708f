"""Reads what the report shows from a run's folder, whether the run is done, still running or has failed."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml

from surefit.config.secrets import for_sharing, remember_secrets_in
from surefit.core.diagnoses import Diagnosis, describe, nearest_path
from surefit.core.secrets import masked
from surefit.training.metrics_log import SIDES, read_lines
from surefit.training.run_folder import RunFolder

Entry = dict[str, Any]


class RunRecord:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.name = name
        self._folder = folder
        try:
            self.summary, self.evaluations = folder.summary(), folder.score_files().current()
            self.outcome = folder.outcome()
            self.metrics, self.steps, self.held_out = folder.metrics.lines(), folder.metrics.steps(), folder.held_out()
            self.rewarded = read_lines(folder.samples_file) if folder.files.owns(folder.samples_file) else []
            self._events = read_lines(folder.events_file) if folder.files.owns(folder.events_file) else []
            has_config = folder.holds_run and folder.config_file.exists()
            values = yaml.safe_load(folder.config_file.read_bytes()) if has_config else None
            remember_secrets_in(values)  # format-1 runs stored secrets unmasked, also in their warnings
            values = for_sharing(values) if isinstance(values, dict) else {}
            self.config_text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True) if values else ""
            self.settings = dict(_flat(values))
        except (OSError, ValueError, yaml.YAMLError) as error:
            message = f"cannot read the files of {folder.path}"
            raise Diagnosis("unreadable-data", message, saw=describe(error)) from error

    @property
    def status(self) -> str:
        return self.summary.get("status", "unfinished")

    @property
    def progress(self) -> str:
        step = self.steps[-1]["step"] if self.steps else 0
        text = f"step {step:,}" + "".join(f" of {each['total']:,}" for each in self._of("Started")[-1:])
        if reason := self.summary.get("stopped_early"):
            return f"{text}; {reason}"
        if self.summary or not self._folder.metrics_file.exists():
            return text
        since = timedelta(seconds=max(0, round(time.time() - self._folder.metrics_file.stat().st_mtime)))
        return f"{text}; it is still running, or was killed: its last metric is {since} old"

    @property
    def diagnosis(self) -> str:
        return str(Diagnosis(**found)) if (found := self.summary.get("diagnosis")) else ""

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(masked(each["text"]) for each in self._of("Note")))

    @property
    def examples(self) -> list[Entry]:
        return list({each["heading"]: each for each in self._of("Shown")}.values())

    @property
    def answers(self) -> dict[str, dict[str, str]]:
        """Map each sample prompt to its answers "before" and "after" training."""
        found: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for each in self._of("Sampled"):
            found[each["prompt"]][each["when"]] = each["answer"]
        return found

    @property
    def seconds(self) -> list[Counter[str]]:
        """Return each rank's seconds by phase, summed over every start of the run."""
        ranks: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for each in self._of("Profiled"):
            for rank, phases in enumerate(each["seconds"]):
                ranks[rank].update(phases)
        return list(ranks.values())

    def curves(self) -> dict[str, dict[int, float | None]]:
        """Map each metric's name to its values by step."""
        curves: defaultdict[str, dict[int, float | None]] = defaultdict(dict)
        for line in self.metrics:
            for key in line.keys() - {"step"}:
                curves[key][line["step"]] = line[key]
        for line in self.steps:
            curves["speed"][line["step"]] = line["tokens"] / line["seconds"] if line["seconds"] else None
        for each in self._of("Profiled"):
            curves["memory"][each["step"]] = max(each["peak_memory"]) / 1e9
        return {key: dict(sorted(curve.items())) for key, curve in curves.items()}

    def _of(self, kind: str) -> list[Entry]:
        return [each for each in self._events if each["event"] == kind]


def records_of(paths: Sequence[Path]) -> list[RunRecord]:
    """Read the runs, expanding a folder of stages into each stage. Names are relative to the common parent."""
    folders = list(dict.fromkeys(folder.resolve() for path in paths for folder in _runs_in(path.expanduser())))
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [RunRecord(RunFolder(folder), str(folder.relative_to(shared))) for folder in folders]


def worst_first(result: Entry) -> list[tuple[str, Entry]]:
    """Return the answers that got worse, and then the others from the lowest score up, each with a word for it."""
    is_right_or_wrong = result.get("task") in ("labels", "json")
    marked = []
    for entry in result.get("answers", []):
        before, after = (entry.get("scores", {}).get(side, 0) for side in SIDES)
        is_wrong = is_right_or_wrong and after < 100
        mark = "got worse" if after < before else "wrong" if is_wrong else "right" * is_right_or_wrong
        marked.append(((min(0, after - before), after), mark, entry))
    return [each[1:] for each in sorted(marked, key=lambda each: each[0])]


def differences(records: list[RunRecord]) -> dict[str, list[Any]]:
    """Map each dotted key in which the runs differ to its value in each run."""
    keys = dict.fromkeys(key for record in records for key in record.settings if key != "output")
    table = {key: [record.settings.get(key) for record in records] for key in keys}
    return {key: values for key, values in table.items() if any(value != values[0] for value in values)}


def _runs_in(path: Path) -> list[Path]:
    def is_run(folder: RunFolder) -> bool:
        return folder.holds_run or bool(folder.summary())

    folder = RunFolder(path)
    stages = [each for each in path.glob("*/") if is_run(RunFolder(each)) and not each.name.startswith(".")]
    if stages and not folder.config_file.exists():
        return sorted(stages, key=lambda each: (each / ".lock" if (each / ".lock").exists() else each).stat().st_mtime)
    if is_run(folder) or (path / ".lock").exists():
        return [path]
    raise Diagnosis("model-not-found", f"there is no run at {path}", help="" if path.exists() else nearest_path(path))


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
