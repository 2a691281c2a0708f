"""Each token's log-probability with its own gradient, holding the logits of only a slice of tokens at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from surefit.core.liveness import liveness
from surefit.kernels.dispatch import with_triton
from surefit.kernels.distribution import Distribution
from surefit.kernels.loss import LOGITS_AT_ONCE, LogitTransform, add_product, centred_logits, count_slices
from surefit.kernels.matmul import product
from surefit.kernels.precision import compute_dtype

SLICES_KEPT = 2  # for the backward pass; more are computed again


class Targets(NamedTuple):
    tokens: Tensor
    places: Tensor  # of each in its answer
    distribution: Distribution

    def part(self, rows: slice) -> "Targets":
        return Targets(self.tokens[rows], self.places[rows], self.distribution)


def plain_log_probs(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """And the entropy at each position."""
    log_probs = targets.distribution.shape(logits.float(), targets.places).log_softmax(1)
    return log_probs.gather(1, targets.tokens[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)


def recomputed_log_probs(
    hidden: Tensor, targets: Targets, head: Callable[[Tensor], Tensor], vocabulary: int, finish: LogitTransform
) -> tuple[Tensor, Tensor]:
    """For any output layer, and with a gradient for the entropy too."""

    def one_slice(hidden: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        liveness.tick()
        return plain_log_probs(finish(head(hidden)), targets.part(rows))

    parts = [checkpoint(one_slice, hidden[rows], rows, use_reentrant=False) for rows in _slices(hidden, vocabulary)]
    log_probs, entropy = map(torch.cat, zip(*parts, strict=True))
    return log_probs, entropy


def linear_log_probs(
    hidden: Tensor, targets: Targets, weight: Tensor, bias: Tensor | None, finish: LogitTransform, with_entropy: bool
) -> tuple[Tensor, Tensor]:
    """For a linear output layer. The entropy has no gradient, and is 0 unless asked for."""
    return _LinearLogProbs.apply(hidden, weight, bias, targets, finish, with_entropy, torch.is_grad_enabled())


def _slices(hidden: Tensor, vocabulary: int) -> list[slice]:
    size = -(-len(hidden) // count_slices(hidden, vocabulary))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _scored_slices(
    hidden: Tensor,
    table: Tensor,
    bias: Tensor | None,
    targets: Targets,
    finish: LogitTransform,
    with_entropy: bool = False,
    training: bool = True,
    reuse: bool = True,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | None]]:
    """Yields a slice's rows, what `_scores` leaves of its logits, its log-probabilities and its entropy."""
    slices, space = _slices(hidden, len(table)), None
    for rows in slices:
        liveness.tick()
        space = space if reuse and space is not None else hidden.new_empty(slices[0].stop, len(table))
        raw, rest = centred_logits(hidden[rows], table, bias, finish, space)
        yield rows, raw, *_scores(raw, targets.part(rows), rest, with_entropy, training)


@with_triton("loss", overwrites=True)
def _scores(
    raw: Tensor, targets: Targets, finish: LogitTransform, with_entropy: bool, training: bool
) -> tuple[Tensor, Tensor | None]:
    """In training, `raw` becomes minus the gradient of the log-probabilities, short of the scale and temperature."""
    logits, tokens, entropy = finish(raw), targets.tokens[:, None], None
    slope = 1 - (logits / finish.cap).square() if finish.cap and training else None
    targets.distribution.shape(logits, targets.places)
    chosen = logits.sub_(logits.amax(1, keepdim=True)).gather(1, tokens)
    weights = logits.exp() if with_entropy else logits.exp_()
    total = weights.sum(1, keepdim=True)
    if with_entropy:
        entropy = (total.log() - logits.mul_(weights).sum(1, keepdim=True) / total)[:, 0]
    if training:
        weights.div_(total).scatter_add_(1, tokens, torch.full_like(total, -1))
        raw.copy_(weights if slope is None else weights.mul_(slope))
    return (chosen - total.log())[:, 0], entropy


class _LinearLogProbs(torch.autograd.Function):
    """A token's gradient is known up to its own factor. Under a frozen layer, that leaves a vector to keep for each."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [tokens, width]
        weight: Tensor,  # [vocabulary, width]
        bias: Tensor | None,
        targets: Targets,
        finish: LogitTransform,
        with_entropy: bool,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.dtype = dtype = compute_dtype(hidden)
        inputs, table = hidden.to(dtype), weight.to(dtype)
        log_probs, entropy = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        layer_learns = training and any(ctx.needs_input_grad[1:3])
        keeps = layer_learns and len(hidden) * len(table) <= SLICES_KEPT * LOGITS_AT_ONCE[hidden.device.type]
        ctx.kept, ctx.slopes = [], torch.empty_like(hidden) if training and not layer_learns else None
        with torch.autocast(hidden.device.type, enabled=False):
            slopes_now = keeps or ctx.slopes is not None
            slices = _scored_slices(inputs, table, bias, targets, finish, with_entropy, slopes_now, reuse=not keeps)
            for rows, excess, own_log_probs, own_entropy in slices:
                log_probs[rows] = own_log_probs
                if own_entropy is not None:
                    entropy[rows] = own_entropy
                if keeps:
                    ctx.kept.append((rows, excess))
                elif ctx.slopes is not None:
                    ctx.slopes[rows] = product(excess, table)
        if layer_learns:
            ctx.save_for_backward(inputs, weight, bias)
        ctx.targets, ctx.finish = targets, finish
        ctx.mark_non_differentiable(entropy)
        return log_probs, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_log_probs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        targets, dtype, unused = ctx.targets, ctx.dtype, (None,) * 4
        factors = d_log_probs[:, None] * (-ctx.finish.scale / targets.distribution.temperature)
        if ctx.slopes is not None:
            return ctx.slopes * factors, None, None, *unused
        inputs, weight, bias = ctx.saved_tensors
        table, (kept, ctx.kept) = weight.to(dtype), (ctx.kept, None)
        d_hidden = torch.empty_like(inputs, dtype=torch.float32)
        d_weight, d_bias = (
            torch.zeros_like(x, dtype=torch.float32) if needed else None
            for x, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        for rows, excess, *_scored in kept or _scored_slices(inputs, table, bias, targets, ctx.finish):
            d_hidden[rows] = product(excess, table) * factors[rows]
            if d_bias is not None:
                d_bias += (factors[rows].T.to(dtype) @ excess)[0]
            if d_weight is not None:
                add_product(d_weight, excess.T, (inputs[rows] * factors[rows]).to(dtype))
        return d_hidden, d_weight, d_bias, *unused
