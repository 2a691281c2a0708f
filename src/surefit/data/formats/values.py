"""Turns one field of a row into text or a list, or says why it cannot."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, Self

from surefit.core.diagnoses import Diagnosis
from surefit.data.row_location import BadRow, Place

MAX_ROW_CHARACTERS = 20_000_000
OVER_THE_LIMIT = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters"
ADJACENT_TEXTS = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(?=(\s*['"])?)""")
NO_LITERAL = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


def too_large(place: Place, hint: str = "split it into several rows; is a line break or a quote missing?") -> Diagnosis:
    return Diagnosis("row-too-long", f"a row {OVER_THE_LIMIT}", at=str(place), help=hint)


class UnclearCell(str):
    """It is not clear what text this cell shows. That is an error only if the cell is trained on."""

    why: str
    help: str

    def __new__(cls, nearest: str, why: str, help: str) -> Self:
        cell = super().__new__(cls, nearest)
        cell.why, cell.help = why, help
        return cell


class NumberLiteral(float):
    """This number remembers how it was written, so that an answer of 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


class ClassLabel(int):
    """This is a `datasets` class. It is its name as text, and its number as a score or to a user's function."""

    name: str

    def __new__(cls, number: int, name: str = "") -> Self:
        label = super().__new__(cls, number)
        label.name = name
        return label


class Passage(str):
    """This is one part of a continuous text that is too long to be tokenized at once."""

    opens = True
    closes = True


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return _is_missing(value) or (isinstance(value, list | dict) and not value)


def as_text(value: Any, field: str, required: bool = True) -> str:
    if _is_missing(value):
        if required:
            raise BadRow(f"{field} is missing", field)
        return ""
    if isinstance(value, ClassLabel):
        return value.name
    if isinstance(value, datetime) and value.time() == time() and not value.tzinfo:
        return str(value.date())  # Arrow and spreadsheets hold a date as its midnight
    if isinstance(value, date | time | Decimal):
        return str(value)
    if isinstance(value, int | float):
        return value.text if isinstance(value, NumberLiteral) else json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f"{field} should be text, but is {str(value)[:80]}", field)
    if isinstance(value, UnclearCell):
        raise BadRow(f'the cell under "{field}" {value.why}', field, value.help)
    if len(value) > MAX_ROW_CHARACTERS:
        raise BadRow(f"{field} {OVER_THE_LIMIT}", field, "split it into several rows")
    if required and not value.strip():
        raise BadRow(f"{field} is empty", field)
    return value


def as_json(value: Any, field: str) -> str:
    def jsonable(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: jsonable(each) for key, each in item.items()}
        if isinstance(item, list):
            return list(map(jsonable, item))
        return item if type(item) in (type(None), bool, int, float, NumberLiteral) else as_text(item, field, False)

    return json.dumps(jsonable(value), ensure_ascii=False)


def as_list(value: Any, field: str) -> list[Any]:
    value = parsed(value, field)
    if not isinstance(value, list):
        raise BadRow(f"{field} is missing" if value is None else f"{field} should be a list", field)
    return value


def parsed(value: Any, field: str) -> Any:
    """Tables, and many JSON files too, hold a nested value as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        if (literal := unpacked(value)) is not value:
            return literal
        raise BadRow(f"{field} should hold JSON: {error.msg} in {value[:80]!r}", field) from error


def unpacked(value: Any) -> Any:
    """Parse a string that holds a list or object in JSON, or in Python as pandas writes it. Return others unchanged."""
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}"):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # NumPy puts a line break or a space between an array's items, and no comma.
    text = ADJACENT_TEXTS.sub(lambda found: found[1] + "," * bool(found[2]), value.strip().replace("}\n {", "}, {"))
    with suppress(*NO_LITERAL), warnings.catch_warnings(action="ignore"):
        if isinstance(found := ast.literal_eval(text), list | dict):
            return found
    return value
