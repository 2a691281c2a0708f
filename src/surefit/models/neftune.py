"""NEFTune (Jain et al., 2023): uniform noise on the input embeddings while training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surefit.data.examples import Example


class NEFTune(NamedTuple):
    """An example's noise follows from `seed` and its own tokens, so no cut of a step changes it."""

    alpha: float
    seed: int

    def added(self, embeddings: Tensor, examples: Sequence[Example], added_tokens: int, packed: bool) -> Tensor:
        width, chance, parts = embeddings.shape[-1], torch.Generator(embeddings.device), []
        for example in examples:
            length = added_tokens + len(example.input_ids)
            most = self.alpha / math.sqrt(length * width)
            chance.manual_seed(self.seed ^ example.key)
            parts.append(
                embeddings.new_empty(length, width, dtype=torch.float32).uniform_(-most, most, generator=chance)
            )
        noise = torch.cat(parts)[None] if packed else pad_sequence(parts, batch_first=True)
        return embeddings + noise.to(embeddings.dtype)
