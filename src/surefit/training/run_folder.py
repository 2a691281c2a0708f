"""The files that a run leaves in `output`."""

import json
import math
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from surefit.checkpoint.atomic import (
    SCRATCH,
    cannot_write,
    clear_unfinished_saves,
    copy_recorded,
    finish_replacing,
    remove,
    scratch_for,
    set_aside,
    write_recorded,
    write_text,
)
from surefit.config import Config, Draft, Source
from surefit.config.data import in_short
from surefit.config.secrets import for_storing
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Evaluated, Event, Note, Rewarded, Stepped
from surefit.data.run_files import CONFIG_HEADER, DATASET_FILE, RunFiles, read_summary
from surefit.training.eval_files import ScoreFiles
from surefit.training.result import RunResult

SIDES = ("base", "run")
# What these name is known by its content, so a user may give its new place.
PLACES = {"model": {"name", "tokenizer"}, "adapter": {"init_from"}, "data": {"train", "eval"}}
LIBRARIES = ("surefit", "torch", "transformers", "tokenizers", "peft", "bitsandbytes", "datasets")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.rehearsal = scratch_for(self.path / "rehearsal")
        self.files = RunFiles(self.path)
        self.events_file = self.path / "events.jsonl"
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.samples_file = self.path / "samples.jsonl"
        self._summary = self.path / "summary.json"
        self._ranks = self.path / ".first-ranks"

    @property
    def holds_run(self) -> bool:
        has_begun = self.summary().get("status") not in (None, "refused")
        if has_begun or any(self.checkpoints.glob("step-*/checkpoint.json")):
            return True
        return self.config_file.is_file() and self.config_file.read_bytes().startswith(CONFIG_HEADER.encode().strip())

    def config(self) -> Config:
        """Return the config that the run trained with. Of edits to config.yaml, only a file's new place counts."""
        draft = Draft.read(self.config_file)
        draft.values = self.relocated(draft.values)
        config, definition = draft.validate(), self.definition()
        return _as_recorded(config, Config.model_validate(definition["config"])) if definition else config

    def relocated(self, values: dict[str, Any]) -> dict[str, Any]:
        """Point the values of its own config.yaml at this folder, if the run has been moved or copied here."""

        def here(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: here(each) for key, each in value.items()}
            if isinstance(value, list):
                return list(map(here, value))
            is_kept = isinstance(value, str) and DATASET_FILE.fullmatch(Path(value).name)
            return str(copy.absolute()) if is_kept and (copy := self.path / Path(value).name).is_file() else value

        if not (definition := self.definition()):
            return values
        output = definition["config"]["output"]
        has_moved = values.get("output") == output and Path(output).expanduser().resolve() != self.path.resolve()
        return values | {"data": here(values.get("data"))} | ({"output": str(self.path)} if has_moved else {})

    def definition(self) -> dict[str, Any]:
        """Return what defines the run's steps, from its summary or newest checkpoint. It is empty before a save."""
        found = [self.summary().get("definition")]
        for manifest in sorted(self.checkpoints.glob("step-*/checkpoint.json"), key=_number_of, reverse=True):
            with suppress(OSError, ValueError, KeyError, TypeError):  # resuming names a damaged checkpoint
                found.append(found[-1] or json.loads(manifest.read_bytes())["run"]["definition"])
        return found[-1] or {}

    def first_ranks(self) -> int | None:
        """On how many ranks the run began, if there is anything to go on from."""
        has_work = self.model.is_dir() or any(self.checkpoints.glob("step-*"))
        return int(self._ranks.read_text(encoding="utf-8")) if has_work and self._ranks.is_file() else None

    def summary(self) -> dict[str, Any]:
        """Empty unless the folder has a summary that surefit wrote."""
        return read_summary(self._summary)

    @contextmanager
    def claimed(self, patience: float = 0) -> Iterator[None]:
        """The lock dies with its process, so a killed run leaves nothing to clear."""
        written = [self.config_file, self.metrics_file, self.events_file, self.model, self.checkpoints]
        written += [self._summary] * (not self.summary())
        if not self.holds_run and (taken := [path.name for path in written if os.path.lexists(path)]):
            message = f"{self.path} is not a surefit run, and its {' and '.join(taken)} would be overwritten"
            raise Diagnosis("output-in-use", message, help="set output to a new folder")
        for path, ours in ((self.path / ".lock", rb""), (self._ranks, rb"\d+")):
            if path.is_file() and not re.fullmatch(ours, path.read_bytes()):
                raise Diagnosis("output-in-use", f"{path} would be overwritten", help="move it, or set another output")
        lock = FileLock(self.path / ".lock", timeout=patience)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
            finish_replacing(self.model)
        except Timeout as error:
            hint = "wait for it, or set output to another folder"
            raise Diagnosis("output-in-use", f"another run is using {self.path}", help=hint) from error
        except OSError as error:
            raise cannot_write(self.path, error) from error
        try:
            yield
        finally:
            lock.release()

    def refuse_clashes(self, config: Config) -> None:
        """Refuse a run that would write to a file of its own data, or to a user's samples.jsonl."""
        written = {path.resolve() for path in (*self._logs(config), self.config_file, self._summary)}
        for source in config.data.sources:
            if Path(source.path).is_file() and Path(source.path).resolve() in written:
                message = f"{source.path} is data of this run, and the run writes a file of that name"
                raise Diagnosis("output-in-use", message, help="move the file, or set output to another folder")
        is_needed = self.samples_file in self._logs(config) and os.path.lexists(self.samples_file)
        if is_needed and not self.files.owns(self.samples_file):
            message = f"{self.samples_file} is not this run's, and would be overwritten"
            raise Diagnosis("output-in-use", message, help="move the file, or set output to another folder")

    def edited(self) -> list[Path]:
        """Return the files that the run would write again, and that are no longer as it wrote them."""
        names = {name for name in self.files.names() if not name.startswith("eval")} - {"model/README.md"}
        paths = (self.path / name for name in sorted(names | {"summary.json"} if names else ()))
        return [path for path in paths if path.is_file() and not self.files.owns(path)]

    def begin(self, config: Config, step: int, evaluated: int | None, ranks: int) -> None:
        """Forgets the metrics of work that the checkpoint does not hold, and the earlier verdict."""
        self.score_files().archive()
        sources = {role: list(map(self._kept, getattr(config.data, role) or [])) or None for role in ("train", "eval")}
        config = config.with_values(data=config.data.with_values(**sources))
        text = yaml.safe_dump(_as_written(config), sort_keys=False, allow_unicode=True)
        write_recorded(self.files, self.config_file, CONFIG_HEADER + text)
        if step == 0:
            write_text(self._ranks, str(ranks))
        try:
            for path in (*self._logs(config), self._summary):
                if not self.files.owns(path):
                    set_aside(path)
            self.files.add({path.name: "" for path in self._logs(config)})
        except OSError as error:
            raise cannot_write(self.path, error) from error
        _keep_lines(
            self.metrics_file, lambda entry: entry["step"] <= step - ("loss" not in entry and evaluated != step)
        )
        if self.files.owns(self.samples_file):
            _keep_lines(self.samples_file, lambda entry: entry["step"] <= step)
        self._summary.unlink(missing_ok=True)

    def _kept(self, source: Source) -> Source:
        """A Dataset that was given in memory has no file but the cache's, so the run keeps a copy."""
        original = Path(source.path)
        if not DATASET_FILE.fullmatch(original.name):
            return source
        copy = (self.path / original.name).absolute()
        if not (self.files.owns(self.path / original.name) or copy.resolve() == original.resolve()):
            copy_recorded(self.files, self.path / original.name, original)
        return source.with_values(path=str(copy))

    def _logs(self, config: Config) -> list[Path]:
        return [self.metrics_file, self.events_file] + [self.samples_file] * bool(config.objective.new_tokens)

    def record(self, event: Event) -> None:
        if isinstance(event, Stepped | Evaluated):
            metrics = {name: value if math.isfinite(value) else None for name, value in event.metrics.items()}
            _append(self.metrics_file, {"step": event.step} | metrics)
        elif isinstance(event, Rewarded):
            _append(self.samples_file, asdict(event))

    def conclude(self, status: str, step: int, diagnosis: dict[str, Any] | None = None, **more: Any) -> None:
        versions = {name: version(name) for name in LIBRARIES + ("deepspeed",) * bool(find_spec("deepspeed"))}
        summary = {
            "status": status,
            "step": step,
            "diagnosis": diagnosis,
            "versions": {"python": platform.python_version()} | versions,
        }
        try:
            if not self.summary():
                set_aside(self._summary)
        except OSError as error:
            raise cannot_write(self._summary, error) from error
        write_text(self._summary, json.dumps(summary | more, indent=1) + "\n")

    def record_failure(self, ending: RunResult, emit: Emit, **more: Any) -> None:
        """What ends before training leaves an earlier run's verdict, unless it stopped an unfinished run again."""
        stopped_again = ending.status == "stopped" and self.summary().get("status") != "done"
        try:
            if ending.begun or stopped_again or not self.holds_run:
                self.conclude(ending.status, ending.step, ending.diagnosis, **more)
        except Diagnosis as also:  # a full disk must not hide the first cause
            emit(Note(f"{also.message} ({also.saw})", warning=True))

    def clear_unfinished(self) -> None:
        """What a rank was writing when it was killed."""
        finish_replacing(self.model)
        clear_unfinished_saves(self.checkpoints)
        for folder in (self.rehearsal, scratch_for(self.model), *self.path.glob(f".model.*{SCRATCH}")):
            remove(folder)
        for file in self.path.glob(f".dataset-*{SCRATCH}"):
            file.unlink()

    def forget_check(self, made: list[Path]) -> None:
        """A check that passed leaves neither an earlier one's refusal nor the folders that it made, innermost first."""
        if self.summary().get("status") == "refused":
            self._summary.unlink()
        for folder in made:
            if {path.name for path in folder.iterdir()} <= {".lock"}:
                shutil.rmtree(folder)

    def metrics(self) -> list[dict[str, Any]]:
        return entries_in(self.metrics_file)

    def steps(self) -> list[dict[str, Any]]:
        return [line for line in self.metrics() if "loss" in line]

    def held_out(self) -> dict[str, dict[str, float]]:
        """Each held-out metric of the `base`, before step 1, and of the `run`: as exported, or else as last judged."""
        judged = [line for line in self.metrics() if "loss" not in line]
        last = self.summary().get("exported_step", judged[-1]["step"] if judged else 0) or None
        scores: dict[str, dict[str, float]] = {}
        for side, step in zip(SIDES, (0, last), strict=True):
            for name, value in (item for line in judged if line["step"] == step for item in line.items()):
                if name.startswith("eval_") and value is not None:
                    scores.setdefault(name.removeprefix("eval_"), {})[side] = value
        return scores

    def scores(self) -> dict[str, Any]:
        """Return what `surefit eval` found for the current model: on the held-out rows, if it has scored those."""
        return next(iter(self.score_files().current()), {})

    def score_files(self) -> ScoreFiles:
        return ScoreFiles(self.files, self.summary())


def entries_in(path: Path) -> list[dict[str, Any]]:
    """Less any line that is being written, or that a kill cut short."""
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return entries


def _append(path: Path, entry: dict[str, Any]) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
    except OSError as error:
        raise cannot_write(path, error) from error


def _keep_lines(path: Path, is_kept: Callable[[dict[str, Any]], bool]) -> None:
    write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries_in(path) if is_kept(entry)))


def _number_of(manifest: Path) -> tuple[int, str]:
    return len(manifest.parent.name), manifest.parent.name


def _as_recorded(config: Config, recorded: Config) -> Config:
    sections = {}
    for name in ("model", "adapter", "data", "objective", "train", "optimizer"):
        now, was = getattr(config, name), getattr(recorded, name)
        if now is None or type(now) is not type(was):
            sections[name] = was
            continue
        edited = {key: value for key, value in was if key not in PLACES.get(name, ()) and value != getattr(now, key)}
        sections[name] = now.with_values(**edited)
    return config.with_values(**sections)


def _as_written(config: Config) -> dict[str, Any]:
    values = for_storing(config.model_dump(mode="json"))
    if config.watchdog.stall_seconds == "auto":  # it follows the run's pace, and has no one value
        del values["watchdog"]["stall_seconds"]
    for key in ("overlong", "date"):  # one is a rule for each kind of row, and the other stays so where none is printed
        if values["data"][key] == "auto":
            del values["data"][key]
    for key in ("machines", "machine_rank", "rendezvous"):  # they differ from launch to launch
        del values["parallel"][key]
    for role in ("train", "eval"):
        values["data"][role] = in_short(values["data"][role])
    return values
