"""Cross-entropy in Triton. Each program reads one token's logits twice, and overwrites them with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefit.kernels.distribution import Distribution
from surefit.kernels.loss import LogitTransform, Targets
from surefit.kernels.triton import OPTIONS

LARGEST_BLOCK = 8192


@triton.jit
def _transformed(row, shift, columns, scale, cap, inverse_temperature, WORDS: tl.constexpr):
    """Return the logits as the softmax takes them, and the cap's slope. Minus infinity marks a banned token."""
    raw = tl.load(row + columns, columns < WORDS, float("-inf")).to(tl.float32)
    logits = raw
    if shift is not None:
        logits += tl.load(shift + columns, columns < WORDS, 0.0).to(tl.float32)
    logits *= scale
    slope = 1.0
    if cap is not None:
        tanh = 2 * tl.sigmoid(2 * logits / cap) - 1
        logits, slope = tanh * cap, 1 - tanh * tanh
    return tl.where(raw == float("-inf"), -1e30, logits * inverse_temperature), slope


@triton.jit(do_not_specialize_on_alignment=["targets"])  # A slice of the targets can start anywhere.
def _cross_entropy(
    raw,
    shift,
    targets,
    losses,
    entropy,
    scale,
    cap,
    inverse_temperature,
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
        logits, _slope = _transformed(row, shift, columns, scale, cap, inverse_temperature, WORDS)
        wanted = tl.where(columns == target, 1 - smoothing, 0.0) + tl.where(columns < WORDS, smoothing / WORDS, 0.0)
        scores += wanted * logits
        higher = tl.maximum(peak, tl.max(logits, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher), 0)
        peak = higher
    log_total = tl.log(total)
    tl.store(losses + token, peak - tl.sum(scores, 0) + log_total)
    if TRAINING or entropy is not None:
        entropy_terms = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, WORDS, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits, slope = _transformed(row, shift, columns, scale, cap, inverse_temperature, WORDS)
            log_probs = logits - peak - log_total
            probs = tl.exp(log_probs)
            entropy_terms -= probs * log_probs
            if TRAINING:
                gradient = probs - tl.where(columns == target, 1 - smoothing, 0.0) - smoothing / WORDS
                tl.store(row + columns, gradient * slope, columns < WORDS)
        if entropy is not None:
            tl.store(entropy + token, tl.sum(entropy_terms, 0))


def token_losses(
    raw: Tensor, targets: Targets, transform: LogitTransform, with_entropy: bool, training: bool
) -> tuple[Tensor, Tensor | None]:
    assert raw.is_contiguous()
    distribution = targets.distribution or Distribution()
    if distribution.min_tokens and targets.positions is not None:
        too_early = targets.positions < distribution.min_tokens
        for stop in distribution.stops:
            raw[:, stop].masked_fill_(too_early, -torch.inf)
    losses, words = raw.new_empty(len(raw), dtype=torch.float32), raw.shape[1]
    entropy = torch.empty_like(losses) if with_entropy else None
    block = min(LARGEST_BLOCK, triton.next_power_of_2(words))
    shift = None if transform.shift is None else transform.shift.contiguous()
    cap = float(transform.cap) if transform.cap else None
    tensors = raw, shift, targets.tokens.contiguous(), losses, entropy
    numbers = float(transform.scale), cap, 1 / distribution.temperature, float(targets.smoothing)
    _cross_entropy[(len(raw),)](*tensors, *numbers, words, block, training, num_warps=max(1, block // 512), **OPTIONS)
    return losses, entropy
