"""Rows under a header: what delimited text and a workbook's sheet have in common, and the first of the two."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from surefit.data.places import BadRow, Place
from surefit.data.rows import Layout, Row, kind_of, lines_of
from surefit.data.values import MAX_ROW_CHARACTERS, too_large
from surefit.diagnoses import Diagnosis

HEADER_WITHIN_ROWS = 20

Cells = tuple[list[str], Place]


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def likely_header(rows: list[list[str]]) -> int:
    """Where no row has known columns. A title fills one cell."""
    return max(range(len(rows)), key=lambda at: min(2, filled(rows[at])), default=0)


def named_rows(rows: Iterable[Cells], above: int) -> Iterator[Row]:
    """The header follows this many rows."""
    rows = iter(rows)
    titles = list(islice(rows, above))
    for cells, heading in islice(rows, 1):
        header = [name.strip() for name in cells]
        lower = [name.lower() for name in header]
        if twice := [name for name in lower if name and lower.count(name) > 1]:
            raise Diagnosis("ambiguous-data", f"two columns are called {twice[0]!r}", at=str(heading))
        for cells, place in titles:
            if filled(cells) >= max(2, filled(header)):
                message = f"this looks like a row, and the header is below it, on {heading.unit} {heading.number}"
                yield Row(BadRow(message), place)
        yield from (Row(_named(header, cells), place) for cells, place in rows if filled(cells))


def _named(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    if filled(cells[len(header) :]):
        message = f"the row has {len(cells)} cells and the header has {len(header)}"
        return BadRow(message, help="name every column, and in a text file put quotes around a cell with the delimiter")
    if [cell.strip() for cell in cells] == header:
        return BadRow("the row repeats the header", help="remove it")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def delimited(path: Path, layout: Layout) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    delimiter, above, heading = _find_header(path, layout)
    # A space that opens a cell is the user's text, unless the header shows that one follows every delimiter.
    spaced = 0 < heading.count(delimiter) == heading.count(delimiter + " ")
    for values, place in named_rows(_cells(path, delimiter, above, spaced), above):
        cells = values.values() if isinstance(values, dict) and delimiter == "\t" else ()
        if any("\t" in cell and "\n" in cell for cell in cells):
            values = BadRow("a quote that opens here takes in the rows below", help='write a leading quote as """')
        yield Row(values, place)


def _find_header(path: Path, layout: Layout) -> tuple[str, int, str]:
    """The delimiter, index and text of the first line with known columns, or else of the likely one."""
    lines = list(islice(lines_of(path), HEADER_WITHIN_ROWS)) or [""]
    delimiters = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            if layout.is_header(_split(line, delimiter)):
                return delimiter, index, line
    index = likely_header([_split(line, max(delimiters, key=line.count)) for line in lines])
    return max(delimiters, key=lines[index].count), index, lines[index]


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _cells(path: Path, delimiter: str, above: int, spaced: bool) -> Iterator[Cells]:
    lines = lines_of(path)
    for number, title in enumerate(islice(lines, above), 1):
        yield _split(title, delimiter), Place(str(path), number)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    place = Place(str(path), above + 1)
    try:
        for cells in reader:
            yield cells, place
            place = Place(str(path), above + reader.line_num + 1)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(place) from error
        hint = 'put a cell that holds quotes inside "…", and double each quote in it'
        raise Diagnosis("unreadable-data", f"{path} has broken quoting", at=str(place), help=hint) from error
