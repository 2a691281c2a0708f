"""Attention on a CPU, as batched matrix products over tiles of queries. No scores are kept for the backward pass.

torch 2.13's own kernel for a CPU multiplies blocks so small that, on AMD's processors, it is several times slower.
"""

from typing import Any

import torch
from torch import Tensor

from surefit.kernels.dropout import draw_mask, masked
from surefit.kernels.packed_layout import Pattern, Tile


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, tiles: list[Tile], pattern: Pattern, bias: Tensor | None
) -> Tensor:
    """Map [heads, tokens, dim] to [tokens, heads, dim]. `bias` is [heads, queries, keys], by relative position."""
    if bias is not None:  # Cropping the bias keeps its gradient small.
        corners = [_corner(tile) for tile in tiles]
        bias = bias[:, : max(rows.stop for rows, _ in corners), : max(columns.stop for _, columns in corners)]
    with torch.autocast("cpu", enabled=False):
        return _Tiled.apply(query, key, value, bias, tiles, pattern)


def _stacked(tensor: Tensor, tile: Tile, groups: int) -> Tensor:
    """Return the tile's rows, with the heads that share a key head stacked one below the other."""
    return tensor[:, tile.queries].reshape(groups, -1, tensor.shape[-1])


def _corner(tile: Tile) -> tuple[slice, slice]:
    """Return the tile's queries and keys, shifted together as far towards the start as they can go."""
    start = min(tile.queries.start, tile.keys.start)
    rows, columns = (slice(side.start - start, side.stop - start) for side in (tile.queries, tile.keys))
    return rows, columns


def _bias_of(bias: Tensor, tile: Tile) -> Tensor:
    rows, columns = _corner(tile)
    return bias[:, rows, columns]


def _weights(
    query: Tensor, key: Tensor, tile: Tile, pattern: Pattern, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the tile's attention weights, and the derivative of the softcap if there is one."""
    scores, slope = torch.bmm(query, key.mT), None
    if pattern.softcap:
        squashed = scores.float().div_(pattern.softcap).tanh_()
        scores, slope = squashed * pattern.softcap, 1 - squashed.square_()
    by_head = scores.view(-1, len(tile.mask), scores.shape[-1])
    if bias is not None:
        by_head += _bias_of(bias, tile)
    by_head[..., scores.shape[-1] - tile.mask.shape[1] :] += tile.mask
    return scores.softmax(-1).to(query.dtype), slope


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, tiles: list[Tile], pattern: Pattern
    ) -> Tensor:
        ctx.tiles, ctx.pattern, ctx.scale = tiles, pattern, pattern.scale or query.shape[-1] ** -0.5
        key = key.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if query.dtype != torch.float32 and not pattern.softcap:
            # The keys' mean changes no attention weight, but would use up the few digits of 16-bit scores.
            key -= key.mean(1, keepdim=True)
        key, masks = key.mul_(ctx.scale).to(query.dtype), []
        outputs = query.new_empty(query.shape[1], len(query), value.shape[-1])
        for tile in tiles:
            weights, _ = _weights(_stacked(query, tile, len(key)), key[:, tile.keys].contiguous(), tile, pattern, bias)
            if pattern.dropout:
                kept, ctx.factor = draw_mask(weights, pattern.dropout)
                weights = masked(weights, kept, ctx.factor)
                masks.append(kept)
            mixed = torch.bmm(weights, value[:, tile.keys].contiguous())
            outputs[tile.queries] = mixed.view(len(query), -1, value.shape[-1]).transpose(0, 1)
        ctx.save_for_backward(query, key, value, bias, *masks)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, *masks = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_key, d_value = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        for at, tile in enumerate(ctx.tiles):
            queries, d_mixed = (_stacked(x, tile, len(key)) for x in (query, d_outputs.transpose(0, 1)))
            keys, values = (x[:, tile.keys].contiguous() for x in (key, value))
            weights, slope = _weights(queries, keys, tile, ctx.pattern, bias)
            used, d_weights = weights, torch.bmm(d_mixed, values.mT)
            if masks:
                used, d_weights = (masked(x, masks[at], ctx.factor) for x in (weights, d_weights))
            d_value[:, tile.keys] += torch.bmm(used.mT, d_mixed)
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            if d_bias is not None:
                _bias_of(d_bias, tile).add_(d_scores.view(len(query), len(tile.mask), -1))
            if slope is not None:
                d_scores *= slope
            d_query[:, tile.queries] = torch.bmm(d_scores, keys).view(len(query), -1, query.shape[-1])
            d_key[:, tile.keys] += torch.bmm(d_scores.mT, queries)
        return d_query, d_key.mul_(ctx.scale), d_value, d_bias, None, None
