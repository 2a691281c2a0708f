"""NEFTune (Jain et al., 2023) adds uniform noise to the input embeddings during training."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surefit.data.examples import Example


class NEFTune(NamedTuple):
    """An example's noise depends only on `seed` and its tokens, so it is the same in any micro-batch."""

    alpha: float
    seed: int

    def add_to(self, embeddings: Tensor, examples: Sequence[Example], added_tokens: int, packed: bool) -> Tensor:
        width, generator, parts = embeddings.shape[-1], torch.Generator(embeddings.device), []
        for example in examples:
            length = added_tokens + len(example.input_ids)
            bound = self.alpha / math.sqrt(length * width)
            generator.manual_seed(self.seed ^ example.key)
            part = embeddings.new_empty(length, width, dtype=torch.float32)
            parts.append(part.uniform_(-bound, bound, generator=generator))
        noise = torch.cat(parts)[None] if packed else pad_sequence(parts, batch_first=True)
        return embeddings + noise.to(embeddings.dtype)
