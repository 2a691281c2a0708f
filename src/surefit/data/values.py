"""Turns one field of a row into text or a list, or says why it cannot."""

import json
import math
from typing import Any, Self

from surefit.data.places import BadRow, Place
from surefit.diagnoses import Diagnosis

MAX_ROW_CHARACTERS = 20_000_000
OVER_THE_LIMIT = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters"


def too_large(place: Place, hint: str = "split it into several rows; is a line break or a quote missing?") -> Diagnosis:
    return Diagnosis("row-too-long", f"a row {OVER_THE_LIMIT}", at=str(place), help=hint)


class Unclear(str):
    """A cell whose text is in doubt, which matters only if it is trained on."""

    why: str
    help: str

    def __new__(cls, nearest: str, why: str, help: str) -> Self:
        cell = super().__new__(cls, nearest)
        cell.why, cell.help = why, help
        return cell


class WrittenNumber(float):
    """As an answer, 1.50 stays 1.50."""

    def __init__(self, text: str) -> None:
        self.text = text


def as_text(value: Any, field: str, required: bool = True) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        if required:
            raise BadRow(f"{field} is missing", field)
        return ""
    if isinstance(value, int | float):
        return value.text if isinstance(value, WrittenNumber) else json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f"{field} should be text, but is {str(value)[:80]}", field)
    if isinstance(value, Unclear):
        raise BadRow(f'the cell under "{field}" {value.why}', field, value.help)
    if len(value) > MAX_ROW_CHARACTERS:
        raise BadRow(f"{field} {OVER_THE_LIMIT}", field, "split it into several rows")
    if required and not value.strip():
        raise BadRow(f"{field} is empty", field)
    return value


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
        raise BadRow(f"{field} should hold JSON: {error.msg} in {value[:80]!r}", field) from error
