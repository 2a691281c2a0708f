"""Reads a data file row by row, keeping each row's line and each value as it was written."""

import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from surefit.core.diagnoses import Diagnosis, describe
from surefit.data.formats.values import MAX_ROW_CHARACTERS, Passage, WrittenNumber, too_large
from surefit.data.places import BadRow, Place
from surefit.data.readers.arrow import arrow_file
from surefit.data.readers.delimited import delimited
from surefit.data.readers.excel import workbook
from surefit.data.readers.rows import Layout, Row, kind_of, lines_of, open_file

PASSAGE_CHARACTERS = 1_000_000


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    if kind_of(path) not in READERS:
        raise Diagnosis(
            "unreadable-data", f"cannot tell how to read {path}", help=f"save it as one of {' '.join(READERS)}"
        )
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


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadRow("a key is given twice", field=next(key for key in keys if keys.count(key) > 1))
    return values


def _json_row(text: str, place: Place, may_hold_rows: bool = False) -> Row:
    if len(text) > MAX_ROW_CHARACTERS and not may_hold_rows:
        raise too_large(place)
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
    for number, line in enumerate(lines_of(path), 1):
        if line.strip():
            yield _json_row(line, Place(str(path), number))


def _json(path: Path, layout: Layout) -> Iterator[Row]:
    """The file holds one array of objects, objects one after another, or one object around the rows."""
    with open_file(path) as file:
        text = file.read()
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,]*")
    start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
    opening = start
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
        is_whole_file = start == opening and end == stop and not layout.is_format_1
        row = _json_row(text[start:end], Place(str(path), line), is_whole_file)
        inner = _rows_within(row.values, layout) if is_whole_file and isinstance(row.values, dict) else []
        if inner and inner[0] is not row.values:
            yield from (Row(values, Place(str(path), number, "row")) for number, values in enumerate(inner, 1))
        else:
            yield _json_row(text[start:end], row.place) if is_whole_file else row
        start = end


def _rows_within(values: dict[str, Any], layout: Layout) -> list[dict[str, Any]]:
    """Return the rows of a file that is one object. pandas writes a table by columns, by index, or split."""
    parts = list(values.values())
    if values.keys() - {"index"} == {"columns", "data"} and all(isinstance(part, list) for part in parts):
        if all(isinstance(cells, list) and len(cells) == len(values["columns"]) for cells in values["data"]):
            return [dict(zip(map(str, values["columns"]), cells, strict=True)) for cells in values["data"]]
    elif parts and all(isinstance(part, dict) and part and part.keys() == parts[0].keys() for part in parts):
        if all(map(str.isdecimal, parts[0])):
            return [{column: cells[number] for column, cells in values.items()} for number in parts[0]]
        if all(map(str.isdecimal, values)) or layout.is_header(list(parts[0])):
            return parts
    elif len(parts) > 1 and all(isinstance(part, list) and len(part) == len(parts[0]) > 1 for part in parts):
        columns = [dict(zip(values, cells, strict=True)) for cells in zip(*parts, strict=True)]
        return columns if any(isinstance(part[0], str) for part in parts) else [values]
    return _unwrapped(values, layout, True)


def _unwrapped(values: dict[str, Any], layout: Layout, is_whole_file: bool) -> list[dict[str, Any]]:
    """Return the rows that an object holds in its one list of objects, each with the object's other keys.

    A file may be one such object, as `{"data": [...]}`. Deeper lists are followed only to known columns, as SQuAD's.
    """
    lists = [key for key, each in values.items() if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(lists) != 1 or layout.is_header(list(values)) or not all(isinstance(row, dict) for row in values[lists[0]]):
        return [values]
    around = {key: each for key, each in values.items() if key != lists[0]}
    rows = [row for inner in values[lists[0]] for row in _unwrapped(around | inner, layout, False)]
    return rows if is_whole_file or (layout.is_header(list(rows[0])) and "question" in rows[0]) else [values]


def _continuous_text(path: Path) -> Iterator[Row]:
    """A long text comes in passages that end at line breaks, so that a file of any size is read in little memory."""
    lines: list[str] = []
    first, size = 1, 0

    def passage(closes: bool) -> Row:
        joined = "".join(lines).lstrip("\n") if first == 1 else "".join(lines)
        text = Passage(joined.rstrip("\n") if closes else joined)
        text.opens, text.closes = first == 1, closes
        return Row({"text": text}, Place(str(path), first))

    for number, line in enumerate(lines_of(path), 1):
        if size >= PASSAGE_CHARACTERS and line.strip():
            yield passage(closes=False)
            lines, first, size = [], number, 0
        lines.append(line)
        size += len(line)
    if any(map(str.strip, lines)):
        yield passage(closes=True)


def _plain_text(path: Path, layout: Layout) -> Iterator[Row]:
    if layout.text_unit is None:
        yield from _continuous_text(path)
        return
    lines: list[str] = []
    first, size = 1, 0

    def document() -> Iterator[Row]:
        if (text := "".join(lines).strip("\n")).strip():
            yield Row({"text": text}, Place(str(path), first))
        lines.clear()

    for number, line in enumerate(lines_of(path), 1):
        first, size = (first, size + len(line)) if lines else (number, len(line))
        if size > MAX_ROW_CHARACTERS:
            raise too_large(Place(str(path), first), "remove data.text_unit")
        lines.append(line)
        if layout.text_unit == "line" or (layout.text_unit == "paragraph" and not line.strip()):
            yield from document()
    yield from document()


READERS: dict[str, Callable[[Path, Layout], Iterator[Row]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": delimited,
    ".tsv": delimited,
    ".xlsx": workbook,
    ".parquet": arrow_file,
    ".arrow": arrow_file,
    ".txt": _plain_text,
}
