"""Summed cross-entropy that holds the logits of only a slice of tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from surefit.core.liveness import liveness
from surefit.kernels.dispatch import with_triton
from surefit.kernels.matmul import product, takes_onednn
from surefit.kernels.precision import compute_dtype
from surefit.kernels.torch_compile import compilable

LOGITS_AT_ONCE = {"cpu": 1 << 24, "mps": 1 << 25, "cuda": 1 << 27}
WORDS_AT_ONCE_ON_CPU = 1024  # MKL multiplies by the whole of a vocabulary at half the speed
LOGITS_IN_CACHE = 1 << 19
ROWS_AVERAGED = 256
FEWEST_TOKENS = 128  # with fewer, reading the output weights takes longer than multiplying by them


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the output layer."""

    scale: float = 1.0
    cap: float | None = None
    shift: Tensor | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.shift is not None:
            logits = logits + self.shift
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def plain_losses(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return functional.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)


def recomputed_loss(
    hidden: Tensor,
    targets: Tensor,
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    finish: LogitTransform,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """For any output layer, one with an adapter too. Each slice's logits are computed again in the backward pass."""

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        liveness.tick()
        return plain_losses(finish(head(hidden)), targets, smoothing)

    count = count_slices(hidden, vocabulary)
    slices = zip(hidden.tensor_split(count), targets.tensor_split(count), strict=True)
    each = torch.cat([checkpoint(losses, *pair, use_reentrant=False) for pair in slices])
    return each.sum(), each


def linear_loss(
    hidden: Tensor, targets: Tensor, weight: Tensor, bias: Tensor | None, finish: LogitTransform, smoothing: float
) -> tuple[Tensor, Tensor]:
    """For a linear output layer. Returns the sum, which has a gradient, and each token's loss, which has none."""
    return _LinearLoss.apply(hidden, weight, bias, targets, finish, smoothing, torch.is_grad_enabled())


def count_slices(hidden: Tensor, vocabulary: int) -> int:
    tokens = max(FEWEST_TOKENS, LOGITS_AT_ONCE[hidden.device.type] // vocabulary)
    return max(1, -(-len(hidden) // tokens))


def logits_in(space: Tensor, hidden: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    logits = space[: len(hidden)]
    words = WORDS_AT_ONCE_ON_CPU if hidden.is_cpu and hidden.dtype == torch.float32 else len(table)
    for rows, columns in zip(table.split(words), logits.split(words, dim=1), strict=True):
        if takes_onednn(hidden, words):
            columns.copy_(product(hidden, rows.T))
        else:
            torch.mm(hidden, rows.T, out=columns)
    return logits if bias is None else logits.add_(bias)


def centred_logits(
    hidden: Tensor, table: Tensor, bias: Tensor | None, finish: LogitTransform, space: Tensor
) -> tuple[Tensor, LogitTransform]:
    """Returns logits in `space`, up to a constant for each row, and what is still to be done to them in fp32."""
    if hidden.dtype == torch.float32 or finish.cap:
        return logits_in(space, hidden, table, bias), finish
    # GPT-2's logits lie near -100, where bf16 has steps of 0.5. Their mean is taken off before they are rounded.
    mean = hidden @ table[:: max(1, len(table) // ROWS_AVERAGED)].mean(0)
    if bias is not None:
        finish = replace(finish, shift=bias if finish.shift is None else finish.shift + bias)
    return torch.addmm(-mean[:, None], hidden, table.T, out=space[: len(hidden)]), finish


def in_cache(logits: Tensor) -> list[slice]:
    """Runs of rows that stay in a CPU's cache from one pass over them to the next."""
    size = max(2, LOGITS_IN_CACHE // logits.shape[1]) if logits.is_cpu else len(logits)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """To a total in fp32, with no second tensor of its size."""
    if left.dtype == total.dtype and not takes_onednn(left, right.shape[1]):
        total.addmm_(left, right)
        return
    size = max(1, LOGITS_IN_CACHE * 4 // total.shape[1]) if total.is_cpu else len(total)
    for rows, part in zip(total.split(size), left.split(size), strict=True):
        rows += product(part, right)


@with_triton("loss", overwrites=True)
@compilable
def _losses(raw: Tensor, targets: Tensor, finish: LogitTransform, smoothing: float, training: bool) -> tuple[Tensor]:
    """In training, `raw` becomes the gradient of its losses, short of the factor `finish.scale`."""
    logits, chosen = finish(raw), targets[:, None]
    slope = 1 - (logits / finish.cap).square() if finish.cap and training else None
    logits -= logits.amax(1, keepdim=True)
    score = logits.gather(1, chosen)
    if smoothing:
        score = torch.lerp(score, logits.mean(1, keepdim=True), smoothing)
    total = logits.exp_().sum(1, keepdim=True)
    if training:
        logits.mul_(total.reciprocal()).scatter_add_(1, chosen, torch.full_like(total, smoothing - 1))
        if smoothing:
            logits -= smoothing / logits.shape[1]
        raw.copy_(logits if slope is None else logits.mul_(slope))
    return ((total.log() - score)[:, 0],)


class _LinearLoss(torch.autograd.Function):
    """The gradient of a sum is known up to one factor, so it is taken while each slice's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [tokens, width]
        weight: Tensor,  # [vocabulary, width]
        bias: Tensor | None,
        targets: Tensor,
        finish: LogitTransform,
        smoothing: float,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        dtype, vocabulary = compute_dtype(hidden), len(weight)
        wanted = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ctx.grads = d_hidden, d_weight, d_bias = [
            torch.zeros_like(x, dtype=torch.float32) if x is not None and needed and training else None
            for x, needed in wanted
        ]
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        inputs, table = hidden.to(dtype), weight.to(dtype)
        size = max(1, -(-len(hidden) // count_slices(hidden, vocabulary)))
        space = inputs.new_empty(size, vocabulary)
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(hidden), size):
                liveness.tick()
                rows = slice(start, start + size)
                d_logits = logits_in(space, inputs[rows], table, bias)
                for part in in_cache(d_logits):
                    (losses[rows][part],) = _losses(d_logits[part], targets[rows][part], finish, smoothing, training)
                if d_bias is not None:
                    d_bias += d_logits.sum(0, dtype=torch.float32)
                if d_hidden is not None:
                    d_hidden[rows] = product(d_logits, table)
                if d_weight is not None:
                    add_product(d_weight, d_logits.T, inputs[rows])
        ctx.scale = finish.scale
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_sum: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(d_sum * ctx.scale) for grad in grads), None, None, None, None
