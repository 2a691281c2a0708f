"""Where a row is, and what is wrong with it. Needs no NumPy, so that a missing file is reported at once."""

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
    """Raised where a row is found unusable; whoever knows the row's place turns it into a diagnosis."""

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
            help=f"{self.help or 'mend the row'}, or set data.bad_rows to drop to leave out and count such rows",
        )
