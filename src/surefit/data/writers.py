"""Writes rows to a new file, in the format that its name asks for, without holding them all in memory."""

import base64
import csv
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from surefit.core.diagnoses import Diagnosis, describe
from surefit.data.formats.values import ClassLabel, NumberLiteral, UnclearCell, as_text
from surefit.data.readers.rows import columns_of

# A table must know its columns before its first row, so a writer may go through the rows twice.
Rows = Callable[[], Iterator[dict[str, Any]]]
ROWS_AT_ONCE = 4096
EXCEL_ROWS, EXCEL_CHARACTERS = 1_048_575, 32_767


def writer_for(path: Path) -> Callable[[Path, Rows], None]:
    if path.suffix.lower() not in WRITERS:
        hint = f"end its name in one of {' '.join(WRITERS)}"
        raise Diagnosis("cannot-write", f"cannot tell in which format to write {path}", help=hint)
    return WRITERS[path.suffix.lower()]


def _plain(value: Any) -> Any:
    """Return the value without the types that the readers add."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, ClassLabel):
        return value.name
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)  # A table marks a gap so, and JSON has no NaN.
    return str(value) if isinstance(value, str) else value


def _json(value: Any) -> str:
    def encoded(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.dumps(_plain(value), ensure_ascii=False, default=encoded)


def _cell(value: Any) -> str:
    if isinstance(value, str | UnclearCell):
        return str(value)
    return _json(value) if isinstance(value, list | dict | bytes) else as_text(value, "", required=False)


def _write_json_lines(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_json(row) + "\n" for row in rows())


def _write_json(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[")
        file.writelines("," * bool(number) + "\n" + _json(row) for number, row in enumerate(rows()))
        file.write("\n]\n")


def write_delimited(path: Path, rows: Rows, separator: str = ",", encoding: str = "utf-8") -> None:
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, columns_of(rows()), delimiter=separator)
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows())


def as_workbook_text(cell: Any, text: str) -> Any:
    """Control codes are written as Excel escapes them, and a text that begins with = does not become a formula."""
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    cell.value = ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    cell.data_type = "s"
    return cell


def _write_workbook(path: Path, rows: Rows) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any) -> Any:
        if type(value) in (int, float, NumberLiteral) and abs(value) < 1e15:  # Excel rounds away any further digit
            return _plain(value)
        return as_workbook_text(WriteOnlyCell(sheet), _cell(value))

    for number, row in enumerate(rows(), 1):
        if number > EXCEL_ROWS or any(len(_cell(value)) > EXCEL_CHARACTERS for value in row.values()):
            message, hint = f"row {number:,} does not fit a workbook", "write a .csv file"
            saw = f"a sheet takes {EXCEL_ROWS:,} rows, and a cell {EXCEL_CHARACTERS:,} characters"
            raise Diagnosis("cannot-write", message, saw=saw, help=hint)
    book, columns = Workbook(write_only=True), columns_of(rows())
    sheet = book.create_sheet()
    sheet.append(list(map(cell, columns)))
    for row in rows():
        sheet.append([cell(row.get(name)) for name in columns])
    book.save(path)


def _write_parquet(path: Path, rows: Rows) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    def tables(schema: Any = None) -> Iterator[Any]:
        remaining = rows()
        while batch := list(map(_plain, islice(remaining, ROWS_AT_ONCE))):
            yield pa.table({name: [row.get(name) for row in batch] for name in columns}, schema)

    columns = columns_of(rows())
    try:
        schema = pa.unify_schemas([table.schema for table in tables()], promote_options="permissive")
        with parquet.ParquetWriter(path, schema) as writer:
            for table in tables(schema):
                writer.write_table(table)
    except (pa.ArrowException, OverflowError) as error:
        message = "the values of a column do not have one type that Parquet can hold"
        raise Diagnosis("cannot-write", message, saw=describe(error), help="write a .jsonl file") from error


WRITERS: dict[str, Callable[[Path, Rows], None]] = {
    ".csv": write_delimited,
    ".tsv": partial(write_delimited, separator="\t"),
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
}
