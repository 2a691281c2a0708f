"""The sequences of a batch that is being sampled, a token at a time: on a static cache, or on the model's own."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from surefit.core.diagnoses import Diagnosis
from surefit.data.examples import Example
from surefit.kernels.cuda_graphs import Graphs, Pass
from surefit.kernels.packed_layout import Lengths
from surefit.kernels.static_cache import StaticCache
from surefit.kernels.transfer import to_device
from surefit.models.fastpath.packing import Packing
from surefit.models.language_model import LanguageModel, NextLogits

# A graph is captured again for each new shape, at the cost of a few tokens. So it reads this many columns more at a
# time, and rows that have ended stay until they are this share of a batch that is large enough to feel them.
GRAPH_COLUMNS = 256
ENDED_SHARE = 0.25
FEW_ROWS = 16


class Rows(Protocol):
    def begin(self, prompts: list[Example], owners: list[int]) -> Tensor:
        """Run each prompt once, and return each row's logits. `owners` names the prompt that a row goes on from."""

    def keep(self, rows: list[int], at_once: bool = False) -> list[int]:
        """Let the others go, if that pays or is asked `at_once`. Return the rows that the batch has now, in order."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Add a token to each row, and return the next logits, which the next call may overwrite."""


class StaticRows:
    """For a causal model that packs. Every pass is a packed row, whose attention the cache supplies."""

    def __init__(self, model: LanguageModel, run: NextLogits, new_tokens: int, graphs: Graphs | None) -> None:
        self._model = model
        self._run = run
        self._new_tokens = new_tokens
        self._graphs = graphs
        self._captured: tuple[tuple[int, int], Pass] | None = None

    def begin(self, prompts: list[Example], owners: list[int]) -> Tensor:
        model, device, ids = self._model, self._model.hardware.device, _prompt_ids(self._model, prompts)
        lengths, places = tuple(map(len, ids)), torch.cat([torch.arange(len(row)) for row in ids])
        stride = GRAPH_COLUMNS if self._graphs else 1
        self._cache = StaticCache(lengths, owners, self._new_tokens, stride, model.hardware.dtype, device)
        self._tokens = torch.zeros(len(owners), dtype=torch.long, device=device)
        inputs = _packed(to_device(torch.cat(ids), device), to_device(places, device), lengths, self._cache.fill)
        ends = to_device(torch.tensor(list(accumulate(lengths))) - 1, device)
        logits = self._run(model.prompted(inputs, _soft_places(model, places)), lambda row: row[0][ends])[1]
        return logits[to_device(torch.tensor(owners), device)]

    def keep(self, rows: list[int], at_once: bool = False) -> list[int]:
        held = self._cache.rows
        if self._graphs and not at_once and (held <= FEW_ROWS or len(rows) > held * (1 - ENDED_SHARE)):
            return list(range(held))
        return self._cache.keep(rows)

    def advance(self, tokens: Tensor) -> Tensor:
        cache = self._cache
        cache.next_column()
        # Not a method, since a graph that failed would keep it, and with it the cache, until garbage is collected.
        function = partial(_next_logits, self._run, cache, self._tokens[: cache.rows].copy_(tokens))
        if not self._graphs:
            return function()
        if not self._captured or self._captured[0] != cache.shape:
            self._captured = None  # its memory is free for the next
            self._captured = cache.shape, self._graphs.replayable(function)
        return self._captured[1]()


def _next_logits(run: NextLogits, cache: StaticCache, tokens: Tensor) -> Tensor:
    return run(_packed(tokens, cache.positions(), (1,) * cache.rows, cache.attention()), lambda row: row[0])[1]


def _packed(ids: Tensor, places: Tensor, lengths: tuple[int, ...], attention: Callable[..., Tensor]) -> dict[str, Any]:
    return {
        "input_ids": ids[None],
        "position_ids": places[None],
        # Given positions and no mask, transformers waits for the device to learn whether the row is packed.
        "attention_mask": torch.ones_like(ids[None], dtype=torch.bool),
        "packing": Packing(Lengths(lengths, ids.device), attention=attention),
        "use_cache": False,
    }


class PlainRows:
    """For any model: padded, on the cache that it makes itself, which grows by a copy."""

    def __init__(self, model: LanguageModel, run: NextLogits) -> None:
        self._model = model
        self._run = lambda inputs: run(inputs | {"use_cache": True}, lambda rows: rows[:, -1])
        self._two_sided = model.architecture.encoder_decoder
        # A model that takes none works them out from the mask.
        self._takes_positions = "position_ids" in inspect.signature(model.base.forward).parameters

    def begin(self, prompts: list[Example], owners: list[int]) -> Tensor:
        model, device, ids = self._model, self._model.hardware.device, _prompt_ids(self._model, prompts)
        side = "right" if self._two_sided else "left"
        places = pad_sequence([torch.arange(len(row)) for row in ids], True, -1, padding_side=side)
        self._mask = to_device((places >= 0).long(), device)
        inputs = {
            "input_ids": to_device(pad_sequence(ids, True, padding_side=side), device),
            "attention_mask": self._mask,
        }
        inputs = model.prompted(inputs, _soft_places(model, places))
        if self._two_sided:
            inputs["decoder_input_ids"] = self._mask.new_full((len(ids), 1), model.base.config.decoder_start_token_id)
        elif self._takes_positions:
            inputs["position_ids"] = to_device(places.clamp_min(0), device)
        outputs, logits = self._run(inputs)
        self._encoded = outputs.encoder_last_hidden_state if self._two_sided else None
        # transformers 5.17 and 5.27 call it by different names.
        self._caches = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        if not self._caches:
            raise Diagnosis("cannot-run", "the model returns no cache, so answers cannot be sampled from it")
        if model.hardware.precision != "fp32" and not self._two_sided:
            for cache in self._caches.values():
                _narrow(cache, model.hardware.dtype)
        self.keep(owners)
        return logits[to_device(torch.tensor(owners), device)]

    def keep(self, rows: list[int], at_once: bool = False) -> list[int]:
        kept = to_device(torch.tensor(rows), self._mask.device)
        self._mask = self._mask[kept]
        self._encoded = None if self._encoded is None else self._encoded[kept]
        for cache in self._caches.values():
            cache.reorder_cache(kept)
        return rows

    def advance(self, tokens: Tensor) -> Tensor:
        inputs: dict[str, Any]
        if self._two_sided:
            inputs = {"decoder_input_ids": tokens[:, None], "encoder_outputs": BaseModelOutput(self._encoded)}
        else:
            inputs = {"input_ids": tokens[:, None]}
            if self._takes_positions:
                inputs["position_ids"] = self._mask.sum(1, keepdim=True)
            self._mask = torch.cat([self._mask, torch.ones_like(self._mask[:, :1])], dim=1)
        return self._run(inputs | self._caches | {"attention_mask": self._mask})[1]


def _narrow(cache: Any, dtype: torch.dtype) -> None:
    """Beside weights in fp32, rotation widens the keys, and attention would cast them all again for each token."""
    layers = [layer for layer in getattr(cache, "layers", ()) if isinstance(getattr(layer, "keys", None), Tensor)]
    if all(layer.keys.dtype == dtype for layer in layers):
        return
    for layer in layers:
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
    update, own = type(cache).update, weakref.ref(cache)  # a cycle would keep its memory past the batch
    cache.update = lambda keys, values, *args, **kwargs: update(
        own(), keys.to(dtype), values.to(dtype), *args, **kwargs
    )


def _prompt_ids(model: LanguageModel, prompts: list[Example]) -> list[Tensor]:
    return [torch.from_numpy(np.pad(prompt.input_ids, (model.virtual_tokens, 0))).long() for prompt in prompts]


def _soft_places(model: LanguageModel, places: Tensor) -> Tensor | None:
    if not model.virtual_tokens:
        return None
    return to_device(((places >= 0) & (places < model.virtual_tokens)).flatten().nonzero()[:, 0], model.hardware.device)
