"""Runs a batch of sequences a token at a time: on a static key-value cache, or on the model's own cache."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from surefit.data.examples import Example
from surefit.kernels.cuda_graphs import CudaGraphs, Pass
from surefit.kernels.packed_layout import Lengths
from surefit.kernels.static_cache import StaticCache
from surefit.kernels.transfer import to_device
from surefit.models.fastpath.packed_attention import Packing
from surefit.models.language_model import LanguageModel, NextLogits

# Each new shape needs a new CUDA graph, which costs the time of a few tokens. So the cache grows by this many columns
# at a time, and finished rows are dropped only once they are this share of a batch of more than FEW_ROWS rows.
GRAPH_COLUMNS = 256
MIN_FINISHED_SHARE = 0.25
FEW_ROWS = 16
SPAN_FOR_A_SHARED_TOKEN = 12


class Decoder(Protocol):
    def prefill(self, prompts: list[Example], owners: list[int]) -> Tensor:
        """Run each prompt once, and return each row's logits. `owners` gives the index of each row's prompt."""

    def keep(self, rows: list[int], at_once: bool = False) -> list[int]:
        """Drop the other rows if that saves time, or always with `at_once`. Return the rows that remain, in order."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Add a token to each row, and return the next logits, which the next call may overwrite."""


class StaticDecoder:
    """This serves a causal model that packs. Every pass is a packed row, whose attention the cache supplies."""

    def __init__(
        self, model: LanguageModel, run: NextLogits, new_tokens: int, graphs: CudaGraphs | None, shares_prefixes: bool
    ) -> None:
        self._shares_prefixes = shares_prefixes
        self._model = model
        self._run = run
        self._new_tokens = new_tokens
        self._graphs = graphs
        self._captured: tuple[tuple[int, int], Pass] | None = None

    def prefill(self, prompts: list[Example], owners: list[int]) -> Tensor:
        model, device, soft_prompt = self._model, self._model.hardware.device, self._model.inputs.soft_prompt
        ids = [soft_prompt.before(prompt.input_ids) for prompt in prompts]
        shared = _shared_openings(ids) if self._shares_prefixes else ()
        lengths = Lengths(tuple(map(len, ids)), device, shared)
        row, positions = torch.cat([own[count:] for own, count in zip_longest(ids, shared)]), lengths.positions
        stride = GRAPH_COLUMNS if self._graphs else 1
        self._cache = StaticCache(lengths, owners, self._new_tokens, stride, model.hardware.dtype)
        self._tokens = torch.zeros(len(owners), dtype=torch.long, device=device)
        inputs = _packed(to_device(row, device), to_device(positions, device), lengths, self._cache.fill)
        ends = to_device(torch.tensor([stop - 1 for _, stop in lengths.spans]), device)
        logits = self._run(soft_prompt.embedded(model.network, inputs, positions), lambda row: row[0][ends])[1]
        return logits[to_device(torch.tensor(owners), device)]

    def keep(self, rows: list[int], at_once: bool = False) -> list[int]:
        batch_size = self._cache.rows
        if (
            self._graphs
            and not at_once
            and (batch_size <= FEW_ROWS or len(rows) > batch_size * (1 - MIN_FINISHED_SHARE))
        ):
            return list(range(batch_size))
        return self._cache.keep(rows)

    def advance(self, tokens: Tensor) -> Tensor:
        cache = self._cache
        cache.next_column()
        # A failed graph would keep a bound method alive, and the cache with it, until garbage is collected.
        function = partial(_next_logits, self._run, cache, self._tokens[: cache.rows].copy_(tokens))
        if not self._graphs:
            return function()
        if not self._captured or self._captured[0] != cache.shape:
            self._captured = None  # This frees the old graph's memory for the new one.
            self._captured = cache.shape, self._graphs.replayable(function)
        return self._captured[1]()


def _shared_openings(ids: list[Tensor]) -> tuple[int, ...]:
    """Return how many tokens each prompt takes from the one before, such as those of a system prompt.

    Attention spans all that lies between an opening and its sequel, so the opening is repeated now and then.
    """
    counts, span = [0], 0
    for one, other in pairwise(ids):
        length = min(len(one), len(other) - 1)
        count = int((one[:length] == other[:length]).cumprod(0).sum())
        span += len(other) - count
        count, span = (count, span) if span <= SPAN_FOR_A_SHARED_TOKEN * count else (0, 0)
        counts.append(count)
    return tuple(counts)


def _next_logits(run: NextLogits, cache: StaticCache, tokens: Tensor) -> Tensor:
    lengths = Lengths((1,) * cache.rows, tokens.device)
    return run(_packed(tokens, cache.positions(), lengths, cache.attention()), lambda row: row[0])[1]


def _packed(ids: Tensor, positions: Tensor, lengths: Lengths, attention: Callable[..., Tensor]) -> dict[str, Any]:
    return {
        "input_ids": ids[None],
        "position_ids": positions[None],
        # Given positions and no mask, transformers waits for the device to learn whether the row is packed.
        "attention_mask": torch.ones_like(ids[None], dtype=torch.bool),
        "packing": Packing(lengths, attention=attention),
        "use_cache": False,
    }


class PaddedDecoder:
    """This serves any model, on the cache that the model makes itself. Without one, all tokens run again each time."""

    def __init__(self, model: LanguageModel, run: NextLogits) -> None:
        self._model = model
        self._run = run
        # The logits at every position of a long prompt would take more memory than the model.
        skips = not model.slices_logits and "logits_to_keep" in inspect.signature(model.base.forward).parameters
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if skips else {})

    def prefill(self, prompts: list[Example], owners: list[int]) -> Tensor:
        model, device = self._model, self._model.hardware.device
        inputs = model.inputs.prefill_inputs(model.network, prompts, device)
        outputs, logits = self._run(inputs | self._options, _last_column)
        self._state, self._texts = model.inputs.decode_state(inputs, outputs), prompts
        # transformers 5.17 and 5.27 call the cache by different names.
        self._caches = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        for cache in self._caches.values() if model.hardware.precision != "fp32" else ():
            _cast_cache(cache, model.hardware.dtype)
        self.keep(owners)
        return logits[to_device(torch.tensor(owners), device)] if self._caches else self._without_cache()

    def keep(self, rows: list[int], at_once: bool = False) -> list[int]:
        kept = to_device(torch.tensor(rows), self._model.hardware.device)
        self._state = {name: tensor[kept] for name, tensor in self._state.items()}
        self._texts = [self._texts[row] for row in rows]
        for cache in self._caches.values():
            cache.reorder_cache(kept)
        return rows

    def advance(self, tokens: Tensor) -> Tensor:
        if not self._caches:
            grown = zip(self._texts, tokens.tolist(), strict=True)
            self._texts = [text.with_answer(np.append(text.answer, np.int32(token))) for text, token in grown]
            return self._without_cache()
        inputs = self._model.inputs.decode_inputs(self._model.network, self._state, tokens)
        return self._run(inputs | self._caches | self._options, _last_column)[1]

    def _without_cache(self) -> Tensor:
        """Run every token again. The batch is padded on the right, since such a model may ignore a mask."""
        batch = self._model.batch(self._texts)
        return self._run(batch.inputs | {"use_cache": False}, lambda rows: rows.flatten(0, 1)[batch.ends])[1]


def _last_column(rows: Tensor) -> Tensor:
    return rows[:, -1]


def _cast_cache(cache: Any, dtype: torch.dtype) -> None:
    """Keep the cache in `dtype`. With fp32 weights the keys come in fp32, and would be cast again for each token."""
    layers = [layer for layer in getattr(cache, "layers", ()) if isinstance(getattr(layer, "keys", None), Tensor)]
    if all(layer.keys.dtype == dtype for layer in layers):
        return
    for layer in layers:
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
    update, cache_ref = type(cache).update, weakref.ref(cache)  # A cycle would outlive the batch.
    cache.update = lambda keys, values, *args, **kwargs: update(
        cache_ref(), keys.to(dtype), values.to(dtype), *args, **kwargs
    )
