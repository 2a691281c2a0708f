"""A key-value cache for sampling, which is allocated once and written in place, and attention over it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from surefit.kernels.attention import packed_attention
from surefit.kernels.packed_layout import Lengths, Pattern, rounded_width
from surefit.kernels.transfer import to_device


class StaticCache:
    """All prompts end in the same column, so each pass writes one column, whose index is kept on the device.

    Attention reads a multiple of `stride` columns. Until it needs more, or rows leave, every pass has the same shapes
    and addresses, which lets a CUDA graph replay it.
    """

    def __init__(
        self,
        prompts: Lengths,
        owners: Sequence[int],
        new_tokens: int,
        stride: int,
        dtype: torch.dtype,
    ) -> None:
        """`prompts` are the lengths of the packed prompts, and `owners` says which of them each row continues."""
        self.rows = len(owners)
        self._written = self._read = longest = max(prompts.each)
        self._width = rounded_width(longest + new_tokens)
        self._stride, self._dtype = stride, dtype
        lengths, device = torch.tensor(prompts.each)[list(owners)], prompts.device
        # The columns before a shorter prompt are masked, and take any of the packed tokens.
        self._sources = to_device(pad_sequence(prompts.rows, True, padding_side="left")[list(owners)], device)
        self._starts = to_device(longest - lengths, device)
        self._columns = torch.arange(self._width, device=device)
        self._column = self._columns.new_zeros(1)
        self._layers: list[tuple[Tensor, Tensor]] = []  # [rows, key heads, columns, dim], in the order of calls

    @property
    def shape(self) -> tuple[int, int]:
        """Return the numbers of rows and columns that a pass reads."""
        return self.rows, self._read

    def fill(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        queries: Lengths,
        keys: Lengths,
        pattern: Pattern,
        bias: Tensor | None,
    ) -> Tensor:
        """Attend within the packed prompts, and give each row its prompt's keys and values."""
        self._layers.append((self._stored(key), self._stored(value)))
        return packed_attention(query, key, value, queries, keys, pattern, bias)

    def next_column(self) -> None:
        self._column.fill_(self._written)
        self._written += 1
        self._read = min(self._width, rounded_width(self._written, self._stride))

    def positions(self) -> Tensor:
        return self._column - self._starts[: self.rows]

    def attention(self) -> Callable[..., Tensor]:
        """Return a replacement for `packed_attention` in one pass, whose row holds one token of each sequence."""
        layers, masks = iter(self._layers), dict[int | None, Tensor]()

        def attend(
            query: Tensor, key: Tensor, value: Tensor, _: Lengths, __: Lengths, pattern: Pattern, bias: Tensor | None
        ) -> Tensor:
            if bias is not None or not pattern.causal:
                raise ValueError("a static cache supports only causal attention with no position bias")
            if pattern.window not in masks:
                masks[pattern.window] = self._mask(pattern.window)
            keys, values = (
                store[: self.rows].index_copy_(2, self._column, new.transpose(0, 2).to(self._dtype))[:, :, : self._read]
                for store, new in zip(next(layers), (key, value), strict=True)
            )
            # The heads that share a key head are treated as its queries, so that no key is repeated.
            grouped = query.transpose(0, 2).to(self._dtype).reshape(self.rows, keys.shape[1], -1, query.shape[3])
            output = _attended(grouped, keys, values, masks[pattern.window], pattern)
            return output.reshape(1, self.rows, query.shape[1], -1)

        return attend

    def keep(self, rows: list[int]) -> list[int]:
        """Drop all other rows, and return these in their new order. The last of them move into the gaps."""
        staying, late = set(rows), (row for row in rows if row >= len(rows))
        order = [row if row in staying else next(late) for row in range(len(rows))]
        if moves := [(gap, row) for gap, row in enumerate(order) if gap != row]:
            gaps, sources = to_device(torch.tensor(moves), self._starts.device).T.contiguous()
            for tensor in [self._starts, *(store[:, :, : self._written] for pair in self._layers for store in pair)]:
                tensor.index_copy_(0, gaps, tensor[sources])
        self.rows = len(rows)
        return order

    def _stored(self, packed: Tensor) -> Tensor:
        # Columns that are read before they are written must be finite. If none is, a host need not touch their pages.
        make = packed.new_empty if self._stride == 1 else packed.new_zeros
        store = make((self.rows, packed.shape[1], self._width, packed.shape[3]), dtype=self._dtype)
        store[:, :, : self._written] = packed[0].transpose(0, 1)[self._sources].transpose(1, 2)
        return store

    def _mask(self, window: int | None) -> Tensor:
        first = self._starts[: self.rows, None]
        if window:
            first = torch.maximum(first, self._column - (window - 1))
        hidden = (self._columns < first) | (self._columns > self._column)
        mask = torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)
        return mask[:, None, None, : self._read]


def _attended(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, pattern: Pattern) -> Tensor:
    if not pattern.softcap:
        return functional.scaled_dot_product_attention(query, keys, values, mask, scale=pattern.scale)
    scale = (pattern.scale or query.shape[3] ** -0.5) / pattern.softcap
    scores = (query @ keys.transpose(2, 3)).float().mul_(scale).tanh_().mul_(pattern.softcap).add_(mask)
    return scores.softmax(3).to(values.dtype) @ values
