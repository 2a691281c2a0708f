"""Cross-entropy of one token's logits in a program, which reads them twice and leaves their gradient in their place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefit.kernels.logprobs import Targets
from surefit.kernels.loss import LogitTransform
from surefit.kernels.triton import OPTIONS

LARGEST_BLOCK = 8192


@triton.jit
def _finished(row, shift, columns, scale, cap, coolness, WORDS: tl.constexpr):
    """Returns the logits as the softmax takes them, and the cap's slope. Minus infinity marks a banned token."""
    raw = tl.load(row + columns, columns < WORDS, float("-inf")).to(tl.float32)
    logits = raw
    if shift is not None:
        logits += tl.load(shift + columns, columns < WORDS, 0.0).to(tl.float32)
    logits *= scale
    slope = 1.0
    if cap is not None:
        tanh = 2 * tl.sigmoid(2 * logits / cap) - 1
        logits, slope = tanh * cap, 1 - tanh * tanh
    return tl.where(raw == float("-inf"), -1e30, logits * coolness), slope


@triton.jit(do_not_specialize_on_alignment=["targets"])  # a slice of them starts anywhere
def _cross_entropy(
    raw,
    shift,
    targets,
    losses,
    entropy,
    scale,
    cap,
    coolness,
    smoothing,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    TRAINING: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    row, target = raw + token * WORDS, tl.load(targets + token)
    peak, total, scores = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WORDS, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits, _slope = _finished(row, shift, columns, scale, cap, coolness, WORDS)
        wanted = tl.where(columns == target, 1 - smoothing, 0.0) + tl.where(columns < WORDS, smoothing / WORDS, 0.0)
        scores += wanted * logits
        higher = tl.maximum(peak, tl.max(logits, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher), 0)
        peak = higher
    log_total = tl.log(total)
    tl.store(losses + token, peak - tl.sum(scores, 0) + log_total)
    if TRAINING or entropy is not None:
        surprise = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, WORDS, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits, slope = _finished(row, shift, columns, scale, cap, coolness, WORDS)
            log_chances = logits - peak - log_total
            chances = tl.exp(log_chances)
            surprise -= chances * log_chances
            if TRAINING:
                excess = chances - tl.where(columns == target, 1 - smoothing, 0.0) - smoothing / WORDS
                tl.store(row + columns, excess * slope, columns < WORDS)
        if entropy is not None:
            tl.store(entropy + token, tl.sum(surprise, 0))


def _launch(
    raw: Tensor,
    targets: Tensor,
    finish: LogitTransform,
    training: bool,
    smoothing: float = 0.0,
    temperature: float = 1.0,
    entropy: Tensor | None = None,
) -> Tensor:
    assert raw.is_contiguous()
    each, words = raw.new_empty(len(raw), dtype=torch.float32), raw.shape[1]
    block = min(LARGEST_BLOCK, triton.next_power_of_2(words))
    tensors = raw, None if finish.shift is None else finish.shift.contiguous(), targets.contiguous(), each, entropy
    numbers = float(finish.scale), float(finish.cap) if finish.cap else None, 1 / temperature, float(smoothing)
    _cross_entropy[(len(raw),)](*tensors, *numbers, words, block, training, num_warps=max(1, block // 512), **OPTIONS)
    return each


def losses(raw: Tensor, targets: Tensor, finish: LogitTransform, smoothing: float, training: bool) -> tuple[Tensor]:
    return (_launch(raw, targets, finish, training, smoothing),)


def scores(
    raw: Tensor, targets: Targets, finish: LogitTransform, with_entropy: bool, training: bool
) -> tuple[Tensor, Tensor | None]:
    distribution = targets.distribution
    if distribution.min_tokens:
        too_early = targets.places < distribution.min_tokens
        for stop in distribution.stops:
            raw[:, stop].masked_fill_(too_early, -torch.inf)
    entropy = raw.new_empty(len(raw), dtype=torch.float32) if with_entropy else None
    return _launch(raw, targets.tokens, finish, training, 0.0, distribution.temperature, entropy).neg_(), entropy
