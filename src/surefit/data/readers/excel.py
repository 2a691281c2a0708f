"""Reads one sheet of an Excel workbook, with each cell as the text that the sheet shows."""

import json
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from surefit.core.diagnoses import Diagnosis, describe
from surefit.data.formats.values import UnclearCell, as_text
from surefit.data.readers.rows import ReadOptions, Row, open_file
from surefit.data.readers.tables import (
    HEADER_WITHIN_ROWS,
    ROWS_COMPARED,
    Cells,
    filled,
    is_among_rows,
    likely_header,
    named_rows,
)
from surefit.data.row_location import Place

ISO_DATES = {"yyyy-mm-dd": "%Y-%m-%d", "yyyy-mm-dd hh:mm:ss": "%Y-%m-%d %H:%M:%S", "yyyy-mm-dd hh:mm": "%Y-%m-%d %H:%M"}
CLOCK = re.compile(r"(hh?):mm(:ss)?(?:;@)?")
AS_TEXT_HINT = "format the column as Text and type the value again, or save the sheet as 'CSV UTF-8'"
FIXED_POINT = re.compile(r"0+(\.0+)?%?")
PARTS = re.compile(
    r"""
    "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^]-]*)[^]]*]
    | (?P<digits>[#0?](?:[#0?,]*[#0?])?(?:\.[#0?]+)?)
    | [_*]. | \[(?:black|blue|cyan|green|magenta|red|white|yellow|color\ ?\d+)]  # padding and colour
    | (?P<literal>[-+()%\s$¢£¥\u20a0-\u20cf]) | (?P<section>;) | (?P<unknown>.)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def read_workbook(path: Path, options: ReadOptions) -> Iterator[Row]:
    with open_file(path, "rb") as file:
        content = file.read()
    try:
        # The formulas are needed to tell one that was never computed from an empty cell.
        with closing(_open(content, results=True)) as results, closing(_open(content, results=False)) as formulas:

            def cells(title: str) -> Iterator[Cells]:
                pairs = zip(_rows(results[title]), _rows(formulas[title]), strict=True)
                for number, pair in enumerate(pairs, 1):
                    texts = [_cell_text(*cell, options) for cell in zip(*pair, strict=False)]
                    yield texts, Place(f"{path} sheet {title}", number, "row")

            titles = [sheet.title for sheet in results.worksheets]
            tops = {title: [row for row, _ in islice(cells(title), ROWS_COMPARED)] for title in titles}
            if title := _choose(path, tops, options):
                yield from named_rows(cells(title), _header(tops[title], f"{path} sheet {title}", options), options)
    except (BadZipFile, KeyError, ParseError, ValueError) as error:
        hint = "save it again as an Excel workbook, with no password"
        raise Diagnosis("unreadable-data", f"{path} is not an .xlsx file", saw=describe(error), help=hint) from error


def _header(top: list[list[str]], name: str, options: ReadOptions) -> int | None:
    if options.header_row is not None:
        return options.header_row - 1 if options.header_row else None
    known = [at for at, row in enumerate(top[:HEADER_WITHIN_ROWS]) if options.is_header(row)]
    known = [at for at in known if options.is_format_1 or not is_among_rows(at, top)]
    return known[0] if known else likely_header(top, name)


def _open(content: bytes, results: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns about styles, which are not read
        return openpyxl.load_workbook(BytesIO(content), read_only=True, data_only=results)


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state too few rows
    return sheet.iter_rows()


def _choose(path: Path, tops: dict[str, list[list[str]]], options: ReadOptions) -> str | None:
    used = [title for title, rows in tops.items() if any(map(filled, rows))]
    widths = {title: _width(tops[title]) for title in used}
    known = [title for title in used if any(map(options.is_header, tops[title][:HEADER_WITHIN_ROWS]))]
    # A sheet as wide as the recognised one may hold more of its rows. A single column is taken to be notes.
    alike = [title for title in used if widths[title] > 1 and (not known or widths[title] == widths[known[0]])]
    fitting = list(dict.fromkeys(known + ([] if options.is_format_1 else alike))) or used
    choice = shlex.quote(f"data.train={{path: {json.dumps(str(path), ensure_ascii=False)}, subset: NAME}}")
    hint = f"choose one of {', '.join(tops)}, by adding {choice}"
    if options.sheet and options.sheet not in tops:
        raise Diagnosis("data-not-found", f"{path} has no sheet {options.sheet}", help=hint)
    if options.sheet:
        return options.sheet
    if len(fitting) > 1:
        raise Diagnosis("ambiguous-data", f"{len(fitting)} sheets of {path} could hold the rows", help=hint)
    options.unread_sheets.update(f"{path} sheet {title}" for title in used if title not in fitting)
    return fitting[0] if fitting else None


def _width(rows: list[list[str]]) -> int:
    """Return the largest number of cells that at least three rows fill."""
    return min([*sorted(map(filled, rows), reverse=True), 0, 0, 0][:3])


def _cell_text(cell: Any, source: Any, options: ReadOptions) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        is_pending = source.data_type == "f" and cell.data_type != "str"  # "str" means that it gave empty text
        return (
            UnclearCell("=", "is a formula with no saved result", "open the workbook and save it") if is_pending else ""
        )
    if cell.data_type == "e":
        return UnclearCell(value, f"holds the error {value}", f"fix its formula, or {AS_TEXT_HINT}")
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    format = cell.number_format.replace("\\", "").lower()
    if isinstance(value, datetime) and format in ISO_DATES:
        return value.strftime(ISO_DATES[format])
    if isinstance(value, time) and (clock := CLOCK.fullmatch(format)):
        return f"{value.hour:0{len(clock[1])}}:{value:%M}" + (f":{value:%S}" if clock[2] else "")
    if not options.is_format_1 or format in ("general", "@") or FIXED_POINT.fullmatch(format):
        # A date that shows no year may really be a typed 1/2 or 3-4, which the spreadsheet converted.
        if isinstance(value, datetime) and "y" in format and "d" in format:
            return as_text(value, "")
        if isinstance(value, int | float) and (text := format_number(Decimal(f"{value:.15g}"), cell.number_format)):
            return text
    why = f"is stored as {value} in the format {cell.number_format}, so it is not clear what text it shows"
    return UnclearCell(str(value), why, AS_TEXT_HINT)


def format_number(value: Decimal, format: str) -> str | None:
    """Format the number as its cell shows it. Return None for an unsupported format, such as a fraction."""
    if format.lower() in ("general", "@"):
        return f"{value:f}"
    sections: list[list[re.Match[str]]] = [[]]  # for positive numbers, negative numbers and zero
    for part in PARTS.finditer(format):
        if part["section"]:
            sections.append([])
        else:
            sections[-1].append(part)
    at = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    parts = sections[at]
    if any(part["unknown"] for part in parts) or sum(bool(part["digits"]) for part in parts) > 1:
        return None
    size = abs(value) * (100 if any(part["literal"] == "%" for part in parts) else 1)
    texts = (
        _digits(size, part["digits"]) if part["digits"] else part[part.lastgroup] for part in parts if part.lastgroup
    )
    text = "".join(texts).strip()
    return "-" * (value < 0 and at == 0) + text


def _digits(size: Decimal, code: str) -> str:
    whole_code, _, places = code.partition(".")
    rounded = size.quantize(Decimal(10) ** -len(places), ROUND_HALF_UP, Context(prec=400))
    whole, _, fraction = f"{rounded:{',' * (',' in whole_code)}f}".partition(".")
    whole, fraction = whole.lstrip("0").zfill(whole_code.count("0")), fraction.rstrip("0").ljust(places.count("0"), "0")
    return f"{whole}.{fraction}" if fraction else whole
