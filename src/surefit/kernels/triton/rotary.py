"""Rotary position embedding in Triton. Each program rotates one token's queries and keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefit.kernels.triton import OPTIONS


@triton.jit
def _rotate_token(
    source, target, token, cos1, cos2, sin1, sin2, HEADS: tl.constexpr, ROWS: tl.constexpr, HALF: tl.constexpr, columns
):
    heads = tl.arange(0, ROWS)[:, None]
    at, inside = (token * HEADS + heads) * (2 * HALF) + columns, (heads < HEADS) & (columns < HALF)
    first = tl.load(source + at, inside, 0.0).to(tl.float32)
    second = tl.load(source + at + HALF, inside, 0.0).to(tl.float32)
    tl.store(target + at, first * cos1 - second * sin1, inside)
    tl.store(target + at + HALF, second * cos2 + first * sin2, inside)


@triton.jit
def _rotate(
    query,
    key,
    cos,
    sin,
    query_out,
    key_out,
    QUERIES: tl.constexpr,
    QUERY_ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    at, inside = token * (2 * HALF) + columns, columns < HALF
    cos1 = tl.load(cos + at, inside, 0.0).to(tl.float32)
    cos2 = tl.load(cos + at + HALF, inside, 0.0).to(tl.float32)
    if BACKWARD:
        sin1 = -tl.load(sin + at + HALF, inside, 0.0).to(tl.float32)
        sin2 = -tl.load(sin + at, inside, 0.0).to(tl.float32)
    else:
        sin1 = tl.load(sin + at, inside, 0.0).to(tl.float32)
        sin2 = tl.load(sin + at + HALF, inside, 0.0).to(tl.float32)
    _rotate_token(query, query_out, token, cos1, cos2, sin1, sin2, QUERIES, QUERY_ROWS, HALF, columns)
    _rotate_token(key, key_out, token, cos1, cos2, sin1, sin2, KEYS, KEY_ROWS, HALF, columns)


def _tokens_outermost(heads: Tensor) -> Tensor:
    """Lay the heads out token by token in memory. Projections already do, and then nothing is copied."""
    swapped = heads.transpose(1, 2)
    return heads if swapped.is_contiguous() else swapped.contiguous().transpose(1, 2)


def rotate_heads(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    batch, queries, tokens, dim = query.shape
    query, key, keys = _tokens_outermost(query), _tokens_outermost(key), key.shape[1]
    cos, sin = (angles.expand(batch, tokens, dim).contiguous() for angles in (cos, sin))
    results = torch.empty_like(query), torch.empty_like(key)
    sizes = (size for count in (queries, keys, dim // 2) for size in (count, triton.next_power_of_2(count)))
    _rotate[(batch * tokens,)](query, key, cos, sin, *results, *sizes, backward, **OPTIONS)
    return results
