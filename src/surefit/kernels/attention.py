"""Attention over sequences that lie end to end, kept inside each sequence."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from surefit.kernels.layout import Lengths, Pattern
from surefit.kernels.tiled import tiled_attention


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, pattern: Pattern, bias: Tensor | None
) -> Tensor:
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim]. `bias` must depend on relative position alone."""
    if torch.is_autocast_enabled(query.device.type):
        # Rotary embeddings leave queries and keys in fp32.
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if bias is None and _has_varlen_kernel(query, value, pattern):
        return _varlen(query, key, value, queries, keys, pattern)
    if query.is_cpu:
        tiles = queries.tiles(keys, pattern, query.dtype)
        bias = None if bias is None else bias.squeeze(0)
        return tiled_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), tiles, pattern, bias)[None]
    assert not queries.shared
    if bias is not None:
        bias = bias[..., : max(queries.each), : max(keys.each)]
    # Split with tokens outermost, as the projections laid them out, so that gradients are joined without a copy.
    pieces = (
        [piece.transpose(1, 2) for piece in tensor.transpose(1, 2).split(list(lengths.each), dim=1)]
        for tensor, lengths in ((query, queries), (key, keys), (value, keys))
    )
    outputs = [_one_sequence(q, k, v, pattern, bias).transpose(1, 2) for q, k, v in zip(*pieces, strict=True)]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()


def plain_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, bias: Tensor | None) -> Tensor:
    """One sequence, by the definition: [1, heads, tokens, dim] in and out."""
    key, value = _repeat_heads(key, query.shape[1], 1), _repeat_heads(value, query.shape[1], 1)
    scores = query @ key.transpose(2, 3) * (pattern.scale or query.shape[-1] ** -0.5)
    if pattern.softcap:
        scores = torch.tanh(scores / pattern.softcap) * pattern.softcap
    if bias is not None:
        scores = scores + bias
    if pattern.causal:
        scores = scores.masked_fill(~_visible(query, pattern.window), -torch.inf)
    weights = functional.dropout(scores.softmax(-1, dtype=torch.float32), pattern.dropout)
    return weights.to(value.dtype) @ value


def _one_sequence(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, bias: Tensor | None) -> Tensor:
    if bias is not None:
        bias = bias[..., : query.shape[2], : key.shape[2]]
    if pattern.softcap or bias is not None:
        return plain_attention(query, key, value, pattern, bias)
    windowed = pattern.window is not None and query.shape[2] > pattern.window
    # Grouped heads would send this call to the kernel that holds every score in memory.
    key, value = _repeat_heads(key, query.shape[1], 1), _repeat_heads(value, query.shape[1], 1)
    return functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=_visible(query, pattern.window) if windowed else None,
        dropout_p=pattern.dropout,
        is_causal=pattern.causal and not windowed,
        scale=pattern.scale,
    )


def _visible(query: Tensor, window: int | None) -> Tensor:
    earlier = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool, device=query.device).tril()
    return earlier.triu(1 - window) if window else earlier


def _repeat_heads(tensor: Tensor, heads: int, dim: int) -> Tensor:
    return tensor if tensor.shape[dim] == heads else tensor.repeat_interleave(heads // tensor.shape[dim], dim)


@cache
def has_flash_kernel(device: torch.device) -> bool:
    """FlashAttention needs Ampere or later, and torch's builds for Windows leave it out."""
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


def _has_varlen_kernel(query: Tensor, value: Tensor, pattern: Pattern) -> bool:
    return (
        has_flash_kernel(query.device)
        and query.dtype in (torch.bfloat16, torch.float16)
        and not (pattern.dropout or pattern.softcap)
        and query.shape[-1] == value.shape[-1] <= 256
        and query.shape[-1] % 8 == 0
    )


def _varlen(query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, pattern: Pattern) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no grouped heads here.
    query, key, value = (_repeat_heads(x[0].transpose(0, 1), query.shape[1], 1) for x in (query, key, value))
    window = ((pattern.window or 0) - 1, 0) if pattern.causal else (-1, -1)
    longest = max(queries.each), max(keys.each)
    output = varlen_attn(
        query, key, value, queries.bounds, keys.bounds, *longest, scale=pattern.scale, window_size=window
    )
    assert isinstance(output, Tensor)
    return output[None]
