"""Attention over sequences that lie end to end, kept inside each sequence."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from surefit.kernels.binned_attention import binned_attention, plan_bins, with_heads
from surefit.kernels.packed_layout import Lengths, Pattern
from surefit.kernels.tiled_attention import tiled_attention
from surefit.kernels.transfer import to_device

VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # it does not in torch 2.11
MOST_KEPT_COPIES = 2  # of a row's keys, for the backward pass


class Varlen(NamedTuple):
    queries: Tensor  # where each sequence starts, and the last one ends
    keys: Tensor
    most_queries: int
    most_keys: int
    gathered: Tensor | None  # each sequence's keys in the row, where sequences share some


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, pattern: Pattern, bias: Tensor | None
) -> Tensor:
    """[1, heads, tokens, dim] -> [1, tokens, heads, dim]. `bias` must depend on relative position alone."""
    kind = query.device.type
    if torch.is_autocast_enabled(kind):
        # Rotary embeddings leave queries and keys in fp32.
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    if query.is_cpu:
        tiles = queries.tiles(keys, pattern, query.dtype)
        bias = None if bias is None else bias.squeeze(0)
        return tiled_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), tiles, pattern, bias)[None]
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    if bias is None and _suits_varlen(query, value, pattern):
        varlen = queries.planned(("varlen", keys.each), partial(_plan_varlen, queries, keys))
        attend = partial(_varlen_attention, varlen=varlen, pattern=pattern)
    else:
        asked = pattern, bias is not None, query.dtype
        bins = queries.planned(("bins", keys.each, *asked), partial(plan_bins, queries, keys, *asked))
        attend = partial(binned_attention, bins=bins, pattern=pattern, bias=bias)
    # Capped scores, and a long prompt's keys once for each of its answers, would outweigh all else that a layer keeps.
    if torch.is_grad_enabled() and (pattern.softcap or sum(keys.each) > MOST_KEPT_COPIES * key.shape[2]):
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=bool(pattern.dropout))
    with torch.autocast(kind, enabled=False):
        return attend(*(x.squeeze(0).transpose(0, 1) for x in (query, key, value)))[None]


def plain_attention(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, bias: Tensor | None) -> Tensor:
    """One sequence, by the definition: [1, heads, tokens, dim] in and out."""
    key, value = with_heads(key, query.shape[1]), with_heads(value, query.shape[1])
    scores = query @ key.transpose(2, 3) * (pattern.scale or query.shape[-1] ** -0.5)
    if pattern.softcap:
        scores = torch.tanh(scores / pattern.softcap) * pattern.softcap
    if bias is not None:
        scores = scores + bias
    if pattern.causal:
        scores = scores.masked_fill(~_visible(query, pattern.window), -torch.inf)
    weights = functional.dropout(scores.softmax(-1, dtype=torch.float32), pattern.dropout)
    return weights.to(value.dtype) @ value


def _visible(query: Tensor, window: int | None) -> Tensor:
    earlier = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool, device=query.device).tril()
    return earlier.triu(1 - window) if window else earlier


@cache
def has_flash_kernel(device: torch.device) -> bool:
    """FlashAttention needs Ampere or later, and torch's builds for Windows leave it out."""
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


def _suits_varlen(query: Tensor, value: Tensor, pattern: Pattern) -> bool:
    return (
        has_flash_kernel(query.device)
        and query.dtype in (torch.bfloat16, torch.float16)
        and not (pattern.dropout or pattern.softcap)
        and query.shape[-1] == value.shape[-1] <= 256
        and query.shape[-1] % 8 == 0
    )


def _plan_varlen(queries: Lengths, keys: Lengths) -> Varlen:
    own = [queries.spans[at][1] - queries.spans[at][0] for at in queries.asking]
    seen = [keys.each[at] for at in queries.asking]
    bounds = (to_device(torch.tensor([0, *accumulate(each)], dtype=torch.int32), keys.device) for each in (own, seen))
    gathered = to_device(torch.cat([keys.rows[at] for at in queries.asking]), keys.device) if any(keys.shared) else None
    return Varlen(next(bounds), next(bounds), max(own), max(seen), gathered)


def _varlen_attention(query: Tensor, key: Tensor, value: Tensor, varlen: Varlen, pattern: Pattern) -> Tensor:
    """[tokens, heads, dim] in and out.

    The kernel puts a sequence's last query level with its last key, so an answer's queries see all of a shared prompt.
    """
    if varlen.gathered is not None:
        key, value = key.index_select(0, varlen.gathered), value.index_select(0, varlen.gathered)
    options: dict[str, Any] = {"window_size": ((pattern.window or 0) - 1, 0) if pattern.causal else (-1, -1)}
    if VARLEN_GROUPS_HEADS:
        options["enable_gqa"] = key.shape[1] != query.shape[1]
    else:
        key, value = with_heads(key, query.shape[1]), with_heads(value, query.shape[1])
    output = varlen_attn(query, key, value, *varlen[:4], scale=pattern.scale, **options)
    assert isinstance(output, Tensor)
    return output
