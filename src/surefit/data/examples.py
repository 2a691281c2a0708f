"""What passes between the stages of data preparation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefit.diagnoses import Diagnosis

IGNORED = -100

Tokens = NDArray[np.int32]


class Place(NamedTuple):
    file: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file} {self.unit} {self.number}"


@dataclass(frozen=True)
class Example:
    input_ids: Tokens
    labels: Tokens  # not shifted; for an encoder-decoder, the target
    place: Place
    encoder_decoder: bool = False

    @property
    def tokens(self) -> int:
        return len(self.input_ids) + (len(self.labels) if self.encoder_decoder else 0)

    def to_bytes(self) -> bytes:
        """All that training sees of the example, for digests."""
        return b"%d:" % len(self.input_ids) + self.input_ids.tobytes() + self.labels.tobytes()

    def supervised(self, virtual_tokens: int = 0) -> int:
        """A causal model cannot predict its first token, unless a soft prompt comes before it."""
        first = 0 if self.encoder_decoder or virtual_tokens else 1
        return int(np.count_nonzero(self.labels[first:] != IGNORED))


class BadRow(Exception):
    """Raised where a row is found unusable; whoever knows the row's place turns it into a diagnosis."""

    def __init__(self, message: str, field: str = "", help: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.help = help

    def at(self, place: Place) -> Diagnosis:
        return Diagnosis(
            "bad-row",
            self.message,
            at=f"{place}, field {self.field}" if self.field else str(place),
            help=f"{self.help or 'mend the row'}, or set data.bad_rows to drop to leave out and count such rows",
        )
