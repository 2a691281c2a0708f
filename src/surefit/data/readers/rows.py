"""Defines the options that every file reader takes and the rows that it yields, and opens compressed files."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from surefit.data.formats.values import MAX_ROW_CHARACTERS, too_large
from surefit.data.row_location import BadRow, Place

COMPRESSED = {".gz", ".bz2", ".xz"}


class Row(NamedTuple):
    values: dict[str, Any] | BadRow
    place: Place


@dataclass(frozen=True)
class ReadOptions:
    is_header: Callable[[list[str]], bool]
    text_unit: str | None = None  # None for continuous text
    sheet: str | None = None
    separator: str | None = None
    header_row: int | None = None
    is_format_1: bool = False
    # The readers report what they find by adding to these sets.
    unread_sheets: set[str] = field(default_factory=set)
    header_rows: set[int] = field(default_factory=set)
    separators: set[str] = field(default_factory=set)


def columns_of(rows: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def kind_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def open_file(path: Path, mode: str = "rt") -> IO[Any]:
    import fsspec

    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), mode, "infer", encoding="utf-8-sig").open()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lines_of(path: Path) -> Iterator[str]:
    """A line that is over the size limit is refused without being read to its end."""
    with open_file(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(Place(str(path), number))
            yield line
