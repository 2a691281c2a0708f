"""What passes between the stages of data preparation."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
    def sequences(self) -> "tuple[Example, ...]":
        """What the model runs on."""
        return (self,)

    @property
    def plain(self) -> "Example":
        """Without what a subclass adds."""
        return Example(self.input_ids, self.labels, self.place, self.encoder_decoder)

    @property
    def tokens(self) -> int:
        return len(self.input_ids) + (len(self.labels) if self.encoder_decoder else 0)

    @property
    def length(self) -> int:
        """The most positions that any side of it takes."""
        return max(len(side) for sequence in self.sequences for side in (sequence.input_ids, sequence.labels))

    def supervised(self, virtual_tokens: int = 0) -> int:
        """A causal model cannot predict its first token, unless a soft prompt comes before it."""
        first = 0 if self.encoder_decoder or virtual_tokens else 1
        return int(np.count_nonzero(self.labels[first:] != IGNORED))

    def answered(self, answer: Tokens) -> "Example":
        """Its prompt, which is all before its first supervised token, with this answer."""
        if self.encoder_decoder:
            return Example(self.input_ids, answer, self.place, True)
        prompt = self.input_ids[: len(self.input_ids) - len(self.answer)]
        labels = np.concatenate([np.full_like(prompt, IGNORED), answer])
        return Example(np.concatenate([prompt, answer]), labels, self.place)

    @property
    def answer(self) -> Tokens:
        return self.labels if self.encoder_decoder else self.input_ids[np.cumsum(self.labels != IGNORED) > 0]

    def extras(self) -> dict[str, Any]:
        """What a subclass adds, as JSON holds it."""
        return {}

    def with_extras(self, extras: dict[str, Any]) -> "Example":
        own = self.input_ids, self.labels, self.place, self.encoder_decoder
        if "rejected" in extras:
            ids, labels = (np.array(extras["rejected"][side], np.int32) for side in ("input_ids", "labels"))
            return Pair(*own, rejected=replace(self.plain, input_ids=ids, labels=labels))
        return (Scored if "score" in extras else Prompt if extras else Example)(*own, **extras)

    def extra_bytes(self) -> bytes:
        return json.dumps(extras, default=str).encode() if (extras := self.extras()) else b""

    def to_bytes(self) -> bytes:
        """All that training sees of the example, for digests."""
        return b"%d:" % len(self.input_ids) + self.input_ids.tobytes() + self.labels.tobytes() + self.extra_bytes()

    @cached_property
    def key(self) -> int:
        """A hash of its content, of 63 bits."""
        return int.from_bytes(hashlib.blake2b(self.to_bytes(), digest_size=8).digest()) >> 1


@dataclass(frozen=True, kw_only=True)
class Pair(Example):
    """Its own tokens are those of the chosen answer."""

    rejected: Example

    @classmethod
    def of(cls, chosen: Example, rejected: Example) -> "Pair":
        return cls(chosen.input_ids, chosen.labels, chosen.place, chosen.encoder_decoder, rejected=rejected)

    @cached_property
    def sequences(self) -> tuple[Example, ...]:
        return self.plain, self.rejected

    @property
    def tokens(self) -> int:
        return sum(sequence.tokens for sequence in self.sequences)

    def supervised(self, virtual_tokens: int = 0) -> int:
        return sum(sequence.supervised(virtual_tokens) for sequence in self.sequences)

    def extras(self) -> dict[str, Any]:
        return {"rejected": {"input_ids": self.rejected.input_ids.tolist(), "labels": self.rejected.labels.tolist()}}


@dataclass(frozen=True, kw_only=True)
class Scored(Example):
    score: float

    def extras(self) -> dict[str, Any]:
        return {"score": self.score}


@dataclass(frozen=True, kw_only=True)
class Prompt(Example):
    """Nothing in it is supervised: the answers are sampled. The rest is for the rewards."""

    prompt: str | list[dict[str, Any]]  # text, or messages
    columns: dict[str, Any]
    context: dict[str, Any]  # its `messages` and `tools`, where the row has more than the prompt says

    @property
    def turns(self) -> list[dict[str, Any]]:
        alone = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        return self.context.get("messages", alone)

    def extras(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "columns": self.columns, "context": self.context}
