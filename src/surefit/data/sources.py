"""Finds the files behind a source, or else its dataset on the Hub, and yields its rows."""

import glob
import hashlib
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from surefit.config import HUB_ID, Source
from surefit.data.files import READERS, read_rows
from surefit.data.places import Place
from surefit.data.rows import Layout, Row, kind_of
from surefit.diagnoses import Diagnosis, describe, nearest_path

SLICE = re.compile(r"(\w+)\[(-?\d+%?|):(-?\d+%?|)\]")
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}


class FileRows:
    def __init__(self, files: list[Path], passed_over: list[Path], layout: Layout, cut: tuple[str, str]) -> None:
        """`cut` is the two ends of a slice, each a number of rows, a percentage, or empty."""
        self.passed_over = passed_over
        self.names = [str(file) for file in files]
        self._files = files
        self._layout = layout
        self._start, self._stop = map(self._row_at, cut)

    def __iter__(self) -> Iterator[Row]:
        return islice(self._all(), self._start, self._stop)

    def _all(self) -> Iterator[Row]:
        for file in self._files:
            yield from read_rows(file, self._layout)

    def _row_at(self, end: str) -> int | None:
        if not end or end.isdecimal():
            return int(end) if end else None
        count = sum(1 for _ in self._all())
        at = round(int(end[:-1]) * count / 100) if end.endswith("%") else int(end)
        return max(0, count + at) if at < 0 else at

    def fingerprint(self) -> list[str]:
        return [_digest(file) for file in self._files]


class DatasetRows:
    """A dataset on the Hub, or one that `datasets` saved to a folder."""

    def __init__(self, source: Source, held_out: bool, stream: bool) -> None:
        import datasets

        self._path = source.path
        self.passed_over: list[Path] = []
        try:
            if Path(source.path).is_dir():
                found = datasets.load_from_disk(source.path)
            else:
                split = source.split or (None if held_out else "train")
                found = datasets.load_dataset(
                    source.path,
                    source.subset,
                    data_files=source.files,
                    revision=source.revision,
                    split=split,
                    streaming=stream,
                )
        except Exception as error:
            raise Diagnosis(
                "data-not-found",
                f"{source.path} is neither a file here nor a dataset that loads",
                saw=describe(error),
                help=f"relative paths start at {Path.cwd()}; a private dataset needs `hf auth login`",
            ) from error
        self.names = [source.path]
        if isinstance(found, dict):
            chosen = _choose_split(source, held_out, list(found))
            found, self.names = found[chosen], [f"{source.path} ({chosen})"]
        self._dataset: Any = found

    def __iter__(self) -> Iterator[Row]:
        try:
            for number, values in enumerate(self._dataset, 1):
                yield Row(values, Place(self.names[0], number, "row"))
        except Exception as error:
            raise Diagnosis("unreadable-data", f"cannot read {self._path}", saw=describe(error)) from error

    def fingerprint(self) -> list[str]:
        # The slice in a split such as `train[:10%]` is not in the files; the caller's key holds it.
        return [_digest(Path(file["filename"])) for file in self._dataset.cache_files]


Rows = FileRows | DatasetRows


def open_source(source: Source, layout: Layout, held_out: bool, stream: bool) -> Rows:
    path = Path(source.path)
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return DatasetRows(source, held_out, stream)
    if missing := not_found(source):
        raise missing
    passed_over, whole, cut = [], source, ("", "")
    if sliced := SLICE.fullmatch(source.split or ""):
        whole, cut = source.with_values(split=sliced[1]), (sliced[2], sliced[3])
    if path.is_dir():
        inside = [file for file in sorted(path.rglob("*")) if file.is_file() and not _is_aside(file.relative_to(path))]
        passed_over = [file for file in inside if kind_of(file) not in READERS]
        files = _of_split(whole, held_out, [file for file in inside if kind_of(file) in READERS])
    elif path.exists():
        files = [path]
    elif not (files := _matches(source.path)):
        return DatasetRows(source, held_out, stream)
    if not files:
        raise Diagnosis(
            "data-not-found", f"there is no data file in {source.path}", help=f"the kinds are {' '.join(READERS)}"
        )
    has_sheets = all(kind_of(file) == ".xlsx" for file in files)
    if (
        (source.subset and not has_sheets)
        or source.files
        or source.revision
        or (whole.split not in (None, "train") and not path.is_dir())
    ):
        message = f"{source.path} is read as files, which have no subset, revision or split but train to choose"
        raise Diagnosis("bad-config", message)
    return FileRows(files, passed_over, layout, cut)


def not_found(source: Source) -> Diagnosis | None:
    """None also for a name that may be on the Hub."""
    path = Path(source.path)
    may_be_on_hub = re.fullmatch(HUB_ID, source.path) and kind_of(path) not in READERS
    if path.exists() or may_be_on_hub or _matches(source.path):
        return None
    return Diagnosis("data-not-found", f"there is no data file at {source.path}", help=nearest_path(path))


def _matches(pattern: str) -> list[Path]:
    return [Path(name) for name in sorted(glob.glob(pattern, recursive=True)) if Path(name).is_file()]  # noqa: PTH207


def _is_aside(file: Path) -> bool:
    return any(part.startswith((".", "~$")) for part in file.parts) or file.stem.lower() in ("readme", "license")


def _of_split(source: Source, held_out: bool, readable: list[Path]) -> list[Path]:
    folder = Path(source.path)
    by_split: dict[str | None, list[Path]] = {}
    for file in readable:
        words = set(re.split(r"[^a-z]+", str(file.relative_to(folder)).lower()))
        split = next((name for name, spellings in SPLIT_WORDS.items() if words & spellings), None)
        by_split.setdefault(split, []).append(file)
    splits = [name for name in by_split if name]
    if splits and None in by_split:
        raise Diagnosis(
            "ambiguous-data",
            f"some files in {folder} are named for a split and some are not",
            saw=f"{by_split[splits[0]][0].name} and {by_split[None][0].name}",
            help="name the files that you mean, by a list or a glob",
        )
    files = (
        by_split[_choose_split(source, held_out, splits)]
        if splits or source.split not in (None, "train")
        else by_split.get(None, [])
    )
    stems: dict[Path, Path] = {}
    for file in files:
        stem = file.parent / file.name.lower().partition(kind_of(file))[0]
        if stems.setdefault(stem, file) != file:
            raise Diagnosis(
                "ambiguous-data",
                f"{folder} seems to hold the same rows twice",
                saw=f"{stems[stem].name} and {file.name}",
                help="name the files that you mean, by a list or a glob",
            )
    return files


def _choose_split(source: Source, held_out: bool, splits: list[str]) -> str:
    wanted = [source.split] if source.split else ["validation", "test"] if held_out else ["train"]
    for name in wanted:
        if name in splits:
            return name
    raise Diagnosis(
        "data-not-found",
        f"{source.path} has no {' or '.join(wanted)} split",
        saw=f"splits: {', '.join(splits) or 'none'}",
        help=f"choose one, as {{path: {source.path}, split: NAME}}",
    )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
