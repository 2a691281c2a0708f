"""Reads a data file row by row, keeping each row's line and each value as it was written."""

import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from surefit.data.delimited import delimited
from surefit.data.places import BadRow, Place
from surefit.data.rows import Layout, Row, kind_of, lines_of, open_file
from surefit.data.values import MAX_ROW_CHARACTERS, WrittenNumber, too_large
from surefit.data.workbooks import workbook
from surefit.diagnoses import Diagnosis, describe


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


def _json_row(text: str, place: Place) -> Row:
    if len(text) > MAX_ROW_CHARACTERS:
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
    """One array of objects, or objects one after another."""
    with open_file(path) as file:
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
    first, size = 1, 0

    def document() -> Iterator[Row]:
        if (text := "".join(lines).strip("\n")).strip():
            yield Row({"text": text}, Place(str(path), first))
        lines.clear()

    for number, line in enumerate(lines_of(path), 1):
        first, size = (first, size + len(line)) if lines else (number, len(line))
        if size > MAX_ROW_CHARACTERS:
            raise too_large(Place(str(path), first), "set data.text_unit to paragraph or line")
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
    ".parquet": _parquet,
    ".txt": _plain_text,
}
