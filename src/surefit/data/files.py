"""Reads a data file row by row, keeping each row's line and each value as it was written."""

import csv
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from surefit.data.places import BadRow, Place
from surefit.data.values import WrittenNumber
from surefit.diagnoses import Diagnosis, describe

COMPRESSED = {".gz", ".bz2", ".xz"}
HEADER_WITHIN_ROWS = 20
MAX_CELL_CHARACTERS = 1 << 26


class Row(NamedTuple):
    values: dict[str, Any] | BadRow
    place: Place


@dataclass(frozen=True)
class Layout:
    is_header: Callable[[list[str]], bool]
    text_unit: str


def kind_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    if kind_of(path) not in READERS:
        raise Diagnosis("unreadable-data", f"cannot tell how to read {path}", help=f"use one of {' '.join(READERS)}")
    try:
        yield from READERS[kind_of(path)](path, layout)
    except UnicodeDecodeError as error:
        raise Diagnosis(
            "unreadable-data",
            f"{path} is not UTF-8 text",
            saw=f"the bytes {error.object[max(0, error.start - 30) : error.end + 10]!r}",
            help="save it again as UTF-8 (in a spreadsheet, 'CSV UTF-8')",
        ) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, RecursionError) as error:
        raise Diagnosis("unreadable-data", f"cannot read {path}", saw=describe(error)) from error


def _open_text(path: Path) -> IO[str]:
    import fsspec

    opened = fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rt", "infer", encoding="utf-8-sig")
    return opened.open()


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadRow("a key is given twice", field=next(key for key in keys if keys.count(key) > 1))
    return values


def _json_row(text: str, place: Place) -> Row:
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys, parse_float=WrittenNumber)
    except json.JSONDecodeError as error:
        hint = "write one whole object on each line (a file that holds one array should end in .json)"
        return Row(BadRow(f"the row is not valid JSON: {error.msg}, at character {error.pos + 1}", help=hint), place)
    except BadRow as bad:
        return Row(bad, place)
    if not isinstance(value, dict):
        return Row(BadRow(f"the row is a JSON {type(value).__name__}, not an object with named fields"), place)
    return Row(value, place)


def _json_lines(path: Path, layout: Layout) -> Iterator[Row]:
    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _json_row(line, Place(str(path), number))


def _json(path: Path, layout: Layout) -> Iterator[Row]:
    """One array of objects, or objects one after another."""
    with _open_text(path) as file:
        text = file.read()
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    if text[start : start + 1] == "[":
        if not text[start + 1 : stop].endswith("]"):
            raise Diagnosis("unreadable-data", f"{path} opens an array and does not close it", help="is it cut short?")
        start, stop = start + 1, stop - 1
    line, counted = 1, 0
    while (gap := between.match(text, start)) and (start := gap.end()) < stop:
        try:
            _, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = f"{path} line {error.lineno}, column {error.colno}"
            raise Diagnosis("unreadable-data", f"{path} is not valid JSON", at=at, saw=error.msg) from error
        line, counted = line + text.count("\n", counted, start), start
        yield _json_row(text[start:end], Place(str(path), line))
        start = end


def _find_header(path: Path, layout: Layout) -> tuple[str, int, str]:
    """The delimiter, index and text of the first line with known columns; failing that, of the first line."""
    with _open_text(path) as file:
        lines = list(islice(file, HEADER_WITHIN_ROWS))
    delimiters = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if layout.is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                return delimiter, index, line
    first = next((index for index, line in enumerate(lines) if line.strip()), 0)
    line = "".join(lines[first : first + 1])
    return max(delimiters, key=line.count), first, line


def _table(path: Path, layout: Layout) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    delimiter, above, heading = _find_header(path, layout)
    # A space that opens a cell is the user's text, unless the header shows that one follows every delimiter.
    spaced = 0 < heading.count(delimiter) == heading.count(delimiter + " ")
    with _open_text(path) as file:
        titles = [next(csv.reader([line], delimiter=delimiter), []) for line in islice(file, above)]
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        place = Place(str(path), above + 1)
        try:
            header = [name.strip() for name in next(reader, [])]
            lower = [name.lower() for name in header]
            if twice := [name for name in lower if name and lower.count(name) > 1]:
                raise Diagnosis("ambiguous-data", f"two columns are called {twice[0]!r}", at=str(place))
            for number, cells in enumerate(titles, 1):
                if sum(bool(cell.strip()) for cell in cells) >= max(2, sum(map(bool, header))):
                    bad = BadRow(f"this looks like a row, and the header is below it, on line {above + 1}")
                    yield Row(bad, Place(str(path), number))
            place = Place(str(path), above + reader.line_num + 1)
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield Row(_named(header, cells, delimiter), place)
                place = Place(str(path), above + reader.line_num + 1)
        except csv.Error as error:
            hint = 'put a cell that holds quotes inside "…", and double each quote in it'
            raise Diagnosis("unreadable-data", f"{path} has broken quoting", at=str(place), help=hint) from error


def _named(header: list[str], cells: list[str], delimiter: str) -> dict[str, Any] | BadRow:
    if any(cell.strip() for cell in cells[len(header) :]):
        message = f"the row has {len(cells)} cells and the header has {len(header)}"
        return BadRow(message, help="put quotes around a cell that holds the delimiter")
    if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        return BadRow("a quote that opens here takes in the rows below", help='write a leading quote as """')
    if [cell.strip() for cell in cells] == header:
        return BadRow("the row repeats the header", help="remove it")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _parquet(path: Path, layout: Layout) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            rows = (values for batch in file.iter_batches(batch_size=256) for values in batch.to_pylist())
            for number, values in enumerate(rows, 1):
                yield Row(values, Place(str(path), number, "row"))
    except pyarrow.ArrowException as error:
        raise Diagnosis("unreadable-data", f"{path} is not a Parquet file", saw=describe(error)) from error


def _plain_text(path: Path, layout: Layout) -> Iterator[Row]:
    lines: list[str] = []
    first = 1

    def document() -> Iterator[Row]:
        if (text := "".join(lines).strip("\n")).strip():
            yield Row({"text": text}, Place(str(path), first))
        lines.clear()

    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            first = first if lines else number
            lines.append(line)
            if layout.text_unit == "line" or (layout.text_unit == "paragraph" and not line.strip()):
                yield from document()
    yield from document()


READERS: dict[str, Callable[[Path, Layout], Iterator[Row]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _plain_text,
}
