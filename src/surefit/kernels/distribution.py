"""The distribution over next tokens: the one that answers are drawn from is the one that they are scored under."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from surefit.kernels.loss import LogitTransform, centred_logits
from surefit.kernels.transfer import to_device

BANNED = -1e30  # finite, so that its probability of 0 times its logarithm is 0


@dataclass(frozen=True)
class Distribution:
    temperature: float = 1.0
    stops: tuple[int, ...] = ()
    min_tokens: int = 0  # an answer has this many before it may have a stop token

    def shape(self, logits: Tensor, places: Tensor) -> Tensor:
        """In place. `places` counts, for each row, the tokens that its answer has already."""
        if self.temperature != 1:
            logits.div_(self.temperature)
        if self.min_tokens:
            stops = to_device(torch.tensor(self.stops, dtype=torch.long), logits.device)
            logits[:, stops] = torch.where(places[:, None] < self.min_tokens, BANNED, logits[:, stops])
        return logits


def linear_logits(hidden: Tensor, table: Tensor, bias: Tensor | None, finish: LogitTransform, space: Tensor) -> Tensor:
    """In fp32, and up to a constant for each row. `space` has the precision of `hidden` and `table`."""
    raw, finish = centred_logits(hidden, table, bias, finish, space)
    return finish(raw)


def noise_size(vocabulary: int) -> int:
    """How many numbers `draw` takes for one token."""
    return 2 * (math.isqrt(vocabulary - 1) + 1)


def draw(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability: a block of the vocabulary by Gumbel noise, then a token in it.

    Rounding, which differs between layouts, changes such a draw about once in a million. With one number against the
    cumulative sum, it would move every boundary at once.
    """
    rows, side = torch.arange(len(logits), device=logits.device), uniform.shape[1] // 2
    weights = logits.new_zeros(len(logits), side * side)
    torch.sub(logits, logits.amax(1, keepdim=True), out=weights[:, : logits.shape[1]]).exp_()
    blocks = weights.view(-1, side, side)
    masses, (outer, inner) = blocks.sum(2), (-uniform.log()).log().to(logits).split(side, dim=1)
    block = (masses.log() - outer).argmax(1)
    tokens = block * side + (blocks[rows, block].log() - inner).argmax(1)
    return tokens, (weights[rows, tokens] / masses.sum(1)).log()
