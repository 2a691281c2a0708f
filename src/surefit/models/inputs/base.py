"""A micro-batch as tensors: its examples end to end in one row, or side by side with padding on the right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surefit.data.examples import IGNORED, Example
from surefit.data.microbatches import common_starts
from surefit.kernels.packed_layout import Lengths
from surefit.kernels.transfer import to_device
from surefit.models.fastpath.packing import Packing


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # for the model
    positions: Tensor  # where, in the flattened output, a supervised token is predicted
    targets: Tensor
    ends: Tensor  # where, in the flattened output, each sequence has its last token
    virtual: Tensor | None  # where, in the flattened input, the soft prompt goes


@dataclass(frozen=True)
class Collator:
    device: torch.device
    virtual_tokens: int = 0
    decoder_inputs: Callable[[Tensor], Tensor] | None = None
    encoder: frozenset[torch.nn.Module] = frozenset()

    def __call__(self, examples: Sequence[Example], packed: bool) -> Batch:
        def joined(rows: list[Tensor], filler: int = 0) -> Tensor:
            return torch.cat(rows)[None] if packed else pad_sequence(rows, batch_first=True, padding_value=filler)

        def lengths(rows: list[Tensor]) -> Lengths:
            return Lengths(tuple(map(len, rows)), self.device)

        ids = [self._after_prompt(example.input_ids, 0) for example in examples]
        places = [torch.arange(len(row)) for row in ids]
        inputs: dict[str, Any] = {"input_ids": joined(ids)}
        if self.decoder_inputs:
            predicted = [torch.from_numpy(example.labels).long() for example in examples]
            inputs["decoder_input_ids"] = joined([self.decoder_inputs(row[None].clone())[0] for row in predicted])
        else:
            predicted = list(map(self._predicted, examples))
        if packed and not self.decoder_inputs:
            inputs["position_ids"] = joined(places)
        if not (packed and self.decoder_inputs):
            # Given positions and no mask, transformers waits for the device to learn whether the row is packed.
            inputs["attention_mask"] = joined([torch.ones_like(row) for row in ids])
        inputs = {name: to_device(tensor, self.device) for name, tensor in inputs.items()}
        if packed:
            inputs["packing"] = Packing(lengths(ids), lengths(predicted) if self.decoder_inputs else None, self.encoder)
        targets = joined(predicted, IGNORED).flatten()
        positions = (targets != IGNORED).nonzero()[:, 0]
        virtual = (joined(places, self.virtual_tokens).flatten() < self.virtual_tokens).nonzero()[:, 0]
        lasts = joined([torch.arange(len(row)) == len(row) - 1 for row in predicted]).flatten()
        return Batch(
            inputs,
            to_device(positions, self.device),
            to_device(targets[positions], self.device),
            to_device(lasts.nonzero()[:, 0], self.device),
            to_device(virtual, self.device) if self.virtual_tokens else None,
        )

    def shared(self, examples: Sequence[Example]) -> Batch:
        """Packed, with what sequences begin with alike in the row once. For a causal model."""
        order, counts = zip(*common_starts(examples), strict=True)
        ids = [self._after_prompt(examples[at].input_ids, 0) for at in order]
        taken = tuple(count and count + self.virtual_tokens for count in counts)
        lengths = Lengths(tuple(map(len, ids)), self.device, taken)
        row = torch.cat([own[count:] for own, count in zip(ids, taken, strict=True)])
        inputs = {"input_ids": row, "position_ids": lengths.places, "attention_mask": torch.ones_like(row)}
        rows = [own for _, own in sorted(zip(order, lengths.rows, strict=True), key=lambda pair: pair[0])]
        targets = torch.cat([self._predicted(example) for example in examples])
        virtual = (lengths.places < self.virtual_tokens).nonzero()[:, 0]
        return Batch(
            {name: to_device(tensor[None], self.device) for name, tensor in inputs.items()}
            | {"packing": Packing(lengths)},
            to_device(torch.cat(rows)[targets != IGNORED], self.device),
            to_device(targets[targets != IGNORED], self.device),
            to_device(torch.stack([own[-1] for own in rows]), self.device),
            to_device(virtual, self.device) if self.virtual_tokens else None,
        )

    def _predicted(self, example: Example) -> Tensor:
        """At each position of a causal model."""
        return torch.cat([self._after_prompt(example.labels, IGNORED)[1:], torch.tensor([IGNORED])])

    def _after_prompt(self, tokens: np.ndarray[Any, Any], filler: int) -> Tensor:
        return torch.cat([torch.full((self.virtual_tokens,), filler), torch.from_numpy(tokens).long()])
