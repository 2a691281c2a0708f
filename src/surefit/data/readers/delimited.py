"""Reads CSV and TSV files, and detects their delimiter, header and quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from surefit.core.diagnoses import Diagnosis
from surefit.data.formats.values import MAX_ROW_CHARACTERS, too_large
from surefit.data.readers.rows import ReadOptions, Row, kind_of, lines_of
from surefit.data.readers.tables import (
    HEADER_WITHIN_ROWS,
    ROWS_COMPARED,
    Cells,
    is_among_rows,
    likely_header,
    named_rows,
)
from surefit.data.row_location import BadRow, Place


def read_delimited(path: Path, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = list(islice(lines_of(path), max(ROWS_COMPARED, options.header_row or 0))) or [""]
    delimiter, above = _find_header(path, lines, options)
    options.separators.add(delimiter)
    heading = "" if above is None else lines[above]
    # A space that opens a cell is the user's text, unless the header shows that one follows every delimiter.
    spaced = 0 < heading.count(delimiter) == heading.count(delimiter + " ")
    has_quoting = delimiter != "\t" or options.is_format_1 or not _has_bare_quotes(path, above or 0)
    for values, place in named_rows(_cells(path, delimiter, above or 0, spaced, has_quoting), above, options):
        if isinstance(values, dict) and delimiter == "\t" and _swallows_rows(list(values.values())):
            values = BadRow(
                "a quote opens here and is not closed, so it swallows the rows below",
                help='write a leading quote as """',
            )
        yield Row(values, place)


def _find_header(path: Path, lines: list[str], options: ReadOptions) -> tuple[str, int | None]:
    """Return the delimiter and the header's line: the configured one, the first with known columns, or a guess."""
    stated, excel_says = options.header_row, re.fullmatch(r"sep=(.)\s*", lines[0])
    delimiters = (
        options.separator or (excel_says and excel_says[1]) or ("\t,;|" if kind_of(path) == ".tsv" else ",;\t|")
    )
    if stated and stated > len(lines):
        raise Diagnosis("bad-config", f"data.header_row is {stated}, but {path} has {len(lines)} lines")
    for index in range(min(HEADER_WITHIN_ROWS, len(lines))) if stated is None else [stated - 1] * bool(stated):
        for delimiter in delimiters:
            if options.is_header(cells := _split(lines[index], delimiter)):
                table = [*_table(lines[:index], delimiter), cells, *_table(lines[index + 1 :], delimiter)]
                if stated or options.is_format_1 or not is_among_rows(index, table):
                    return delimiter, index
    tables = {each: _table(lines[max(0, (stated or 0) - 1) :], each) for each in delimiters}
    delimiter = max(tables, key=lambda each: _rows_alike(tables[each]))
    if stated is not None:
        return delimiter, stated - 1 if stated else None
    return delimiter, likely_header(tables[delimiter], str(path))


def _table(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return a row for each line. The continuation lines of a multi-line cell give empty rows."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows: list[list[str]] = []
    for cells in reader:
        rows += [cells] + [[]] * (reader.line_num - len(rows) - 1)
    return rows


def _rows_alike(rows: list[list[str]]) -> int:
    """Return the size of the largest group of rows that have the same number of cells."""
    return max((count for width, count in Counter(map(len, rows)).items() if width > 1), default=0)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _swallows_rows(cells: list[str]) -> bool:
    return any("\t" in cell and "\n" in cell for cell in cells)


def _has_bare_quotes(path: Path, above: int) -> bool:
    """Detect a TSV file written with no quoting: every line has the same number of tabs, but quotes do not pair."""
    widths, is_broken = set(), False
    for line in filter(str.strip, islice(lines_of(path), above, None)):
        widths.add(line.count("\t"))
        if len(widths) > 1:
            return False
        if '"' in line:
            cells = line.rstrip("\n").split("\t")
            is_broken |= any(cell.startswith('"') and not re.fullmatch(r'"([^"]|"")*+"', cell) for cell in cells)
    return is_broken and widths != {0}


def _cells(path: Path, delimiter: str, above: int, spaced: bool, has_quoting: bool) -> Iterator[Cells]:
    lines = lines_of(path)
    for number, title in enumerate(islice(lines, above), 1):
        yield [] if title.startswith("sep=") else _split(title, delimiter), Place(str(path), number)
    quote = '"' if has_quoting else None
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True, quotechar=quote)
    place = Place(str(path), above + 1)
    try:
        for cells in reader:
            yield cells, place
            place = Place(str(path), above + reader.line_num + 1)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(place) from error
        hint = 'put a cell that holds quotes inside "…", and double each quote in it'
        hint += f"\nif the cells are not separated by {delimiter!r}, state data.separator"
        raise Diagnosis("unreadable-data", f"{path} has broken quoting", at=str(place), help=hint) from error
