"""What passes between the stages of data preparation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from surefit.data.places import Place

IGNORED = -100

Tokens = NDArray[np.int32]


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
