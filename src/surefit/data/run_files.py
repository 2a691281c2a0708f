"""Records which files in a run's folder surefit wrote. Only those are ever replaced, and none is read as data."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

RECORD = ".surefit-files.jsonl"
CONFIG_HEADER = "# The settings of this run, written by surefit with every `auto` resolved.\n"
SECONDS_TO_COPY = 2  # in a run that was copied, files may be this much newer than the summary

# A log keeps growing, so it is recognised by these keys in its first line and not by a hash.
LOG_KEYS = {
    "metrics.jsonl": {"step"},
    "samples.jsonl": {"step", "answer", "reward", "parts"},
    "events.jsonl": {"event"},
}
SCORES_FILE = re.compile(r"eval(-step-\d+(-\w+)*)?\.json")
DATASET_FILE = re.compile(r"dataset-[0-9a-f]{16}\.(arrow|jsonl)")  # a Dataset that was given in memory
CHECKPOINT_FOLDER = re.compile(r"step-(0|[1-9][0-9]*)")
CHECKPOINT_FILE = re.compile(r"checkpoint\.json|state(-\d+)?\.safetensors")
# These are the files that transformers and peft save for a model and its tokenizer, and surefit.json.
MODEL_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_|processor_|(video_)?preprocessor_)?config\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json|(vocab|merges)\.txt|(source|target)\.spm"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model|bpe\.codes|[\w.-]+\.tiktoken"
    r"|surefit\.json|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
# Any of these files changes what is loaded from an export's folder. A `tokenizer.model` or `vocab.json` does not.
OVERRIDING_FILE = re.compile(
    r"(added_tokens|special_tokens_map|adapter_config|tekken)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)


class RunFiles:
    """Each line of the record has a file's path in the run and a stamp, which is a hash of its content.

    The line is added before the file is moved into place, so that a kill between the two loses nothing. Runs of the
    first release have no record, so their files are recognised by name and content.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._record = folder / RECORD

    @property
    def has_begun(self) -> bool:
        if self._record.is_file():
            return "config.yaml" in self._stamps()
        is_trained = read_summary(self.folder / "summary.json").get("status") not in (None, "refused")
        return is_trained or _has_header(self.folder / "config.yaml")

    def names(self) -> set[str]:
        """Return the paths under which the run has written, whatever they hold now."""
        return set(self._stamps())

    def owns(self, path: Path, found_at: Path | None = None) -> bool:
        """Tell whether this file is still the one that surefit wrote. If it was moved, pass its path as `found_at`."""
        name, path = path.relative_to(self.folder).as_posix(), found_at or path
        if not path.is_file():
            return False
        if name == "summary.json":  # a refused run writes it too, and must not change the record
            return bool(read_summary(path))
        if not (stamps := self._stamps().get(name)):
            return False
        if name in LOG_KEYS:
            return _is_log(path)
        return "" in stamps or content_hash(path) in stamps or _is_truncated(path)

    def add(self, stamps: dict[str, str]) -> None:
        """Record these files. An empty stamp matches any content."""
        earlier = [] if self._record.is_file() else self._recognized()
        entries = [(name, self._first_stamp(name)) for name in earlier]
        entries += stamps.items()
        lines = "".join(json.dumps({"path": name, "stamp": stamp}) + "\n" for name, stamp in entries)
        with self._record.open("a", encoding="utf-8") as file:
            file.write("\n" + lines)  # a kill may have cut the last line short
            file.flush()
            os.fsync(file.fileno())

    def _stamps(self) -> dict[str, set[str]]:
        if not self._record.is_file():
            return {name: {"edited" * self._is_newer_than_summary(name)} for name in self._recognized()}
        stamps: dict[str, set[str]] = {}
        for line in self._record.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                stamps.setdefault(entry["path"], set()).add(entry["stamp"])
        return stamps

    def _first_stamp(self, name: str) -> str:
        return (
            ""
            if name in LOG_KEYS
            else "edited"
            if self._is_newer_than_summary(name)
            else content_hash(self.folder / name)
        )

    def _is_newer_than_summary(self, name: str) -> bool:
        """The summary is written last, so a model file that is newer must have been edited by the user."""
        summary = self.folder / "summary.json"
        if not (name.startswith("model/") and summary.is_file()):
            return False
        return (self.folder / name).stat().st_mtime > summary.stat().st_mtime + SECONDS_TO_COPY

    def _recognized(self) -> list[str]:
        if not self.has_begun:
            return []
        found = [self.folder / name for name in LOG_KEYS if _is_log(self.folder / name)]
        found += [path for path in [self.folder / "config.yaml"] if _has_header(path)]
        found += [path for path in self.folder.glob("eval*.json") if _holds_scores(path)]
        found += [self.folder / "model" / name for name in model_files(self.folder / "model")]
        return [path.relative_to(self.folder).as_posix() for path in found]


def is_run_file(path: Path) -> bool:
    """Tell whether a run wrote this file, so that a folder or a glob of data can pass over it."""
    path = path.absolute()
    if path.suffix == ".html":
        return is_report(path)
    is_named_as_ours = SCORES_FILE.fullmatch(path.name) or DATASET_FILE.fullmatch(path.name)
    if is_named_as_ours or path.name in ("summary.json", "config.yaml", *LOG_KEYS):
        return RunFiles(path.parent).owns(path)
    if (MODEL_FILE.fullmatch(path.name) or path.name == "README.md") and path.with_name("surefit.json").is_file():
        return True  # it is part of an export
    for folder in path.parents:
        run = folder.parent
        if folder.name == "model" and path.relative_to(run).as_posix() in RunFiles(run).names():
            return True
        is_saved = folder.name == "checkpoints" and path.parent.parent == folder and is_checkpoint_file(path)
        is_tracked = folder.name == "tensorboard" and path.name.startswith("events.out.tfevents")
        is_tracked |= folder.name == "wandb" and (run / ".wandb-id").is_file()
        if (is_saved or is_tracked) and RunFiles(run).has_begun:
            return True
    return False


def is_checkpoint_file(path: Path) -> bool:
    return bool(CHECKPOINT_FOLDER.fullmatch(path.parent.name) and CHECKPOINT_FILE.fullmatch(path.name))


def model_files(folder: Path) -> list[str]:
    """Return the relative paths of the files in a folder whose names are those of model or tokenizer files."""
    found = (path for path in [*folder.glob("*"), *folder.glob("additional_chat_templates/*")] if path.is_file())
    return sorted(filter(MODEL_FILE.fullmatch, (path.relative_to(folder).as_posix() for path in found)))


def is_report(path: Path) -> bool:
    start = _start(path, 1 << 16)
    return start.lower().startswith(b"<!doctype html>") and " · surefit</title>".encode() in start


def read_summary(path: Path) -> dict[str, Any]:
    """Return an empty dict unless the file is a summary that surefit wrote."""
    found = _object_in(path)
    return found if isinstance(found.get("versions"), dict) and "surefit" in found["versions"] else {}


def content_hash(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return xxhash.xxh3_128_hexdigest(content)
    with content.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _start(path: Path, count: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)


def _object_in(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes()) if _start(path, 1) == b"{" else {}
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _has_header(path: Path) -> bool:
    return _start(path, len(CONFIG_HEADER)).startswith(CONFIG_HEADER.strip().encode())


def _holds_scores(path: Path) -> bool:
    return bool(SCORES_FILE.fullmatch(path.name)) and _object_in(path).keys() >= {"held_out", "scores", "answers"}


def _is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = next((line for line in file if line.strip()), b"")
    try:
        first = json.loads(line)
    except ValueError:  # it is empty, or a kill cut its first line short
        return any(start.startswith(line.strip()[: len(start)]) for start in (b'{"step"', b'{"event"'))
    return isinstance(first, dict) and first.keys() >= LOG_KEYS[path.name]


def _is_truncated(path: Path) -> bool:
    """A weights file that is shorter than its header says is a damaged file of ours, and not a user's edit."""
    if path.suffix != ".safetensors":
        return False
    size, length = path.stat().st_size, int.from_bytes(_start(path, 8), "little")
    if size < 8 + length:
        return size <= 8 or _start(path, 9).endswith(b"{")
    try:
        tensors = json.loads(_start(path, 8 + length)[8:]).values()
        return bool(size < 8 + length + max(each["data_offsets"][1] for each in tensors if "data_offsets" in each))
    except (ValueError, TypeError, AttributeError):
        return False
