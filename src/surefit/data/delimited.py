"""Reads text whose cells lie between commas, semicolons, tabs or bars."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from surefit.data.places import BadRow, Place
from surefit.data.rows import Layout, Row, kind_of, lines_of
from surefit.data.tables import HEADER_WITHIN_ROWS, Cells, likely_header, named_rows
from surefit.data.values import MAX_ROW_CHARACTERS, too_large
from surefit.diagnoses import Diagnosis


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
    delimiter = max(delimiters, key=lambda each: _lines_alike(lines, each))
    index = likely_header([_split(line, delimiter) for line in lines])
    return delimiter, index, lines[index]


def _lines_alike(lines: list[str], delimiter: str) -> int:
    """The most that it cuts into one number of cells."""
    widths = Counter(len(_split(line, delimiter)) for line in lines)
    return max((count for width, count in widths.items() if width > 1), default=0)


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
