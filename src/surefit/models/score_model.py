"""A sequence classifier: a score for each text, or as a critic, a value before each token of an answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from surefit.data.examples import Example
from surefit.models.inputs.base import Batch
from surefit.models.model import Model


class ScoreModel(Model):
    @property
    def head(self) -> Any:
        """None for an encoder, which pools in a way of its own."""
        return getattr(self.base, "classification_head" if self.architecture.encoder_decoder else "score", None)

    @property
    def why_not_packed(self) -> str | None:
        return "it is an encoder" if self.head is None else super().why_not_packed

    def outputs(self, examples: Sequence[Example]) -> Tensor:
        return self(examples).flatten()

    def forward(self, examples: Sequence[Example]) -> Tensor:
        """[examples, labels]. A text's end follows from its length, never from the ids of its tokens."""
        if self.architecture.encoder_decoder:  # such a classifier gives the text to both of its stacks
            examples = [replace(each.plain, labels=each.input_ids, encoder_decoder=True) for each in examples]
        batch = self._batch_to_score(examples)
        if self.head is not None:
            return self._at(batch, batch.ends)
        with self.hardware.autocast():
            return self.base(**self.prompted(batch.inputs, batch.virtual)).logits.float()

    def values(self, examples: Sequence[Example]) -> Tensor:
        """[supervised tokens]"""
        batch = self._batch_to_score(examples)
        return self._at(batch, batch.positions)[:, 0]

    def _at(self, batch: Batch, positions: Tensor) -> Tensor:
        with self.hardware.autocast():
            hidden = self.base.base_model(**self.prompted(batch.inputs, batch.virtual), use_cache=False)[0]
            return self.head(hidden.flatten(0, 1).index_select(0, positions)).float()
