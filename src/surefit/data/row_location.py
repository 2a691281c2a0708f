"""Says where a row is and what is wrong with it. It avoids importing NumPy, so a missing file is reported at once."""

from collections.abc import Sequence
from typing import NamedTuple

from surefit.core.diagnoses import Diagnosis


class Place(NamedTuple):
    file: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file} {self.unit} {self.number}"


class BadRow(Exception):
    """A row cannot be used. The caller that knows the row's place turns this into a diagnosis."""

    def __init__(self, message: str, field: str = "", help: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.help = help

    def at(self, place: Place, also: Sequence[str] = ()) -> Diagnosis:
        return Diagnosis(
            "bad-row",
            self.message,
            at=f"{place}, field {self.field}" if self.field else str(place),
            saw="\n".join(f"also {fault}" for fault in also),
            help=f"{self.help or 'fix the row'}, or set data.bad_rows to drop to leave out and count such rows",
        )
