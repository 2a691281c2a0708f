"""Reads one sheet of an Excel workbook, with each cell as the text that the sheet shows."""

import json
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from decimal import Decimal
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from surefit.core.diagnoses import Diagnosis, describe
from surefit.data.formats.values import Unclear, as_text
from surefit.data.places import Place
from surefit.data.readers.headers import HEADER_WITHIN_ROWS, ROWS_COMPARED, filled, is_among_rows, likely_header
from surefit.data.readers.number_formats import FIXED_POINT, shown_number
from surefit.data.readers.rows import Layout, Row, open_file
from surefit.data.readers.tables import Cells, named_rows

ISO_DATES = {"yyyy-mm-dd": "%Y-%m-%d", "yyyy-mm-dd hh:mm:ss": "%Y-%m-%d %H:%M:%S", "yyyy-mm-dd hh:mm": "%Y-%m-%d %H:%M"}
CLOCK = re.compile(r"(hh?):mm(:ss)?(?:;@)?")
AS_TEXT = "format the column as Text and type the value again, or save the sheet as 'CSV UTF-8'"


def workbook(path: Path, layout: Layout) -> Iterator[Row]:
    with open_file(path, "rb") as file:
        content = file.read()
    try:
        # Only the second tells a formula that was never worked out from an empty cell.
        with closing(_open(content, results=True)) as results, closing(_open(content, results=False)) as formulas:

            def cells(title: str) -> Iterator[Cells]:
                pairs = zip(_rows(results[title]), _rows(formulas[title]), strict=True)
                for number, pair in enumerate(pairs, 1):
                    yield (
                        [_shown(*cell, layout) for cell in zip(*pair, strict=False)],
                        Place(f"{path} sheet {title}", number, "row"),
                    )

            tops = {
                sheet.title: [row for row, _ in islice(cells(sheet.title), ROWS_COMPARED)]
                for sheet in results.worksheets
            }
            if title := _choose(path, tops, layout):
                yield from named_rows(cells(title), _header(tops[title], f"{path} sheet {title}", layout), layout)
    except (BadZipFile, KeyError, ParseError, ValueError) as error:
        hint = "save it again as an Excel workbook, with no password"
        raise Diagnosis("unreadable-data", f"{path} is not an .xlsx file", saw=describe(error), help=hint) from error


def _header(top: list[list[str]], name: str, layout: Layout) -> int | None:
    if layout.header_row is not None:
        return layout.header_row - 1 if layout.header_row else None
    known = [at for at, row in enumerate(top[:HEADER_WITHIN_ROWS]) if layout.is_header(row)]
    known = [at for at in known if layout.is_format_1 or not is_among_rows(at, top)]
    return known[0] if known else likely_header(top, name)


def _open(content: bytes, results: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles, which are not read
        return openpyxl.load_workbook(BytesIO(content), read_only=True, data_only=results)


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state too few rows
    return sheet.iter_rows()


def _choose(path: Path, tops: dict[str, list[list[str]]], layout: Layout) -> str | None:
    used = [title for title, rows in tops.items() if any(map(filled, rows))]
    widths = {title: _width(tops[title]) for title in used}
    known = [title for title in used if any(map(layout.is_header, tops[title][:HEADER_WITHIN_ROWS]))]
    # A table as wide as the known one may hold more of its rows, under other names or none. Notes are no table.
    alike = [title for title in used if widths[title] > 1 and (not known or widths[title] == widths[known[0]])]
    fitting = list(dict.fromkeys(known + ([] if layout.is_format_1 else alike))) or used
    choice = shlex.quote(f"data.train={{path: {json.dumps(str(path), ensure_ascii=False)}, subset: NAME}}")
    hint = f"choose one of {', '.join(tops)}, by adding {choice}"
    if layout.sheet and layout.sheet not in tops:
        raise Diagnosis("data-not-found", f"{path} has no sheet {layout.sheet}", help=hint)
    if layout.sheet:
        return layout.sheet
    if len(fitting) > 1:
        raise Diagnosis("ambiguous-data", f"{len(fitting)} sheets of {path} could hold the rows", help=hint)
    layout.unread_sheets.update(f"{path} sheet {title}" for title in used if title not in fitting)
    return fitting[0] if fitting else None


def _width(rows: list[list[str]]) -> int:
    """Return the most cells that three rows fill."""
    return min([*sorted(map(filled, rows), reverse=True), 0, 0, 0][:3])


def _shown(cell: Any, source: Any, layout: Layout) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        is_pending = source.data_type == "f" and cell.data_type != "str"  # the latter gave empty text
        return Unclear("=", "is a formula with no saved result", "open the workbook and save it") if is_pending else ""
    if cell.data_type == "e":
        return Unclear(value, f"holds the error {value}", f"mend its formula, or {AS_TEXT}")
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    format = cell.number_format.replace("\\", "").lower()
    if isinstance(value, datetime) and format in ISO_DATES:
        return value.strftime(ISO_DATES[format])
    if isinstance(value, time) and (clock := CLOCK.fullmatch(format)):
        return f"{value.hour:0{len(clock[1])}}:{value:%M}" + (f":{value:%S}" if clock[2] else "")
    if not layout.is_format_1 or format in ("general", "@") or FIXED_POINT.fullmatch(format):
        # A date that shows no year may be a typed 1/2 or 3-4, which the spreadsheet took for one.
        if isinstance(value, datetime) and "y" in format and "d" in format:
            return as_text(value, "")
        if isinstance(value, int | float) and (text := shown_number(Decimal(f"{value:.15g}"), cell.number_format)):
            return text
    return Unclear(
        str(value), f"is stored as {value} in the format {cell.number_format}, whose text is in doubt", AS_TEXT
    )
