"""The distribution over next tokens. Answers are sampled from it and scored under it, so the two always agree."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from surefit.kernels.transfer import to_device

BANNED = -1e30  # It is finite, so that a probability of 0 times its logarithm is 0.


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0
    stops: tuple[int, ...] = ()
    min_tokens: int = 0  # An answer cannot stop before it has this many tokens.

    def adjust_(self, logits: Tensor, positions: Tensor) -> Tensor:
        """Apply the temperature and ban early stops, in place. `positions` counts each answer's tokens so far."""
        if self.temperature != 1:
            logits.div_(self.temperature)
        if self.min_tokens:
            stops = to_device(torch.tensor(self.stops, dtype=torch.long), logits.device)
            logits[:, stops] = torch.where(positions[:, None] < self.min_tokens, BANNED, logits[:, stops])
        return logits


def noise_size(vocabulary: int) -> int:
    """Return how many uniform numbers `draw` needs for one token."""
    return 2 * (math.isqrt(vocabulary - 1) + 1)


def draw(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token for each row, and its log-probability. Gumbel noise picks a block of words, then a word in it.

    Rounding, which differs between layouts, changes such a draw about once in a million. If one number were compared
    with the cumulative sum, rounding would move every boundary at once.
    """
    rows, side = torch.arange(len(logits), device=logits.device), uniform.shape[1] // 2
    weights = logits.new_zeros(len(logits), side * side)
    torch.sub(logits, logits.amax(1, keepdim=True), out=weights[:, : logits.shape[1]]).exp_()
    blocks = weights.view(-1, side, side)
    masses, (outer, inner) = blocks.sum(2), (-uniform.log()).log().to(logits).split(side, dim=1)
    block = (masses.log() - outer).argmax(1)
    tokens = block * side + (blocks[rows, block].log() - inner).argmax(1)
    return tokens, (weights[rows, tokens] / masses.sum(1)).log()
