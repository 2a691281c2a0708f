"""Samples answers in a batch, with a cache. A prompt runs once for all its answers, and one that has ended leaves."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from surefit.data.examples import Example
from surefit.data.places import Place
from surefit.diagnoses import Diagnosis
from surefit.events.pulse import pulse
from surefit.kernels.distribution import Distribution, draw, noise_size
from surefit.models.language import LanguageModel


@dataclass(frozen=True)
class Request:
    prompt: Example
    seeds: list[tuple[int, ...]]  # one for each answer; with the weights, it decides that answer
    max_new_tokens: int

    @property
    def tokens(self) -> int:
        return len(self.seeds) * (self.prompt.tokens + self.max_new_tokens)

    @property
    def place(self) -> Place:
        return self.prompt.place


class Answer(NamedTuple):
    tokens: list[int]  # with the stop token, if it came to one
    log_probs: list[float]


def decode(
    model: LanguageModel, requests: Sequence[Request], distribution: Distribution, all_done: Callable[[bool], bool]
) -> list[list[Answer]]:
    """`all_done` hears after each token whether this batch is done. Until it agrees, the model goes on running."""
    device, (limit,) = model.hardware.device, {request.max_new_tokens for request in requests}
    streams = [np.random.PCG64(np.random.SeedSequence(seed)) for request in requests for seed in request.seeds]
    answers = [Answer([], []) for _ in streams]
    owners = torch.tensor([at for at, request in enumerate(requests) for _ in request.seeds], device=device)
    live = list(range(len(answers)))
    with model.decoding() as run:
        rows = _Rows(model, run)
        logits = rows.begin([request.prompt for request in requests])[owners]
        rows.keep(owners)
        for place in range(limit):
            pulse.tick()
            if live:
                uniform = torch.from_numpy(_uniform([streams[at] for at in live], noise_size(logits.shape[1])))
                tokens, log_probs = draw(distribution.shape(logits, owners.new_full((len(live),), place)), uniform)
                for at, token, log_prob in zip(live, tokens.tolist(), log_probs.tolist(), strict=True):
                    answers[at].tokens.append(token)
                    answers[at].log_probs.append(log_prob)
            going = [row for row, at in enumerate(live) if answers[at].tokens[-1] not in distribution.stops]
            if place == limit - 1 or all_done(not going):
                break
            if len(going) < len(live):
                kept = torch.tensor(going or [0], device=device)  # one row stays, to keep other ranks company
                live, tokens = [live[row] for row in going], tokens[kept]
                rows.keep(kept)
            logits = rows.advance(tokens)
    in_order = iter(answers)
    return [[next(in_order) for _ in request.seeds] for request in requests]


def _uniform(streams: list[np.random.PCG64], size: int) -> np.ndarray[Any, Any]:
    """From raw bits, whose stream NumPy keeps fixed between releases. Never 0 or 1."""
    return ((np.stack([stream.random_raw(size) for stream in streams]) >> 12) + 0.5) / 2**52


class _Rows:
    """What the model needs of the sequences that are going on."""

    def __init__(self, model: LanguageModel, run: Callable[[dict[str, Any]], tuple[Any, Tensor]]) -> None:
        self._model = model
        self._run = run
        self._two_sided = model.architecture.encoder_decoder
        # A model that takes none works them out from the mask.
        self._takes_positions = "position_ids" in inspect.signature(model.base.forward).parameters

    def begin(self, prompts: list[Example]) -> Tensor:
        model, virtual = self._model, self._model.virtual_tokens

        def padded(rows: list[Tensor], filler: int) -> Tensor:
            side = "right" if self._two_sided else "left"
            return pad_sequence(rows, True, filler, padding_side=side).to(model.hardware.device)

        ids = [torch.from_numpy(np.pad(prompt.input_ids, (virtual, 0))).long() for prompt in prompts]
        places = padded([torch.arange(len(row)) for row in ids], -1)
        self._mask = (places >= 0).long()
        soft = ((places >= 0) & (places < virtual)).flatten().nonzero()[:, 0] if virtual else None
        inputs = model.prompted({"input_ids": padded(ids, 0), "attention_mask": self._mask}, soft)
        if self._two_sided:
            inputs["decoder_input_ids"] = places.new_full((len(ids), 1), model.base.config.decoder_start_token_id)
        elif self._takes_positions:
            inputs["position_ids"] = places.clamp_min(0)
        outputs, logits = self._run(inputs)
        self._encoded = outputs.encoder_last_hidden_state if self._two_sided else None
        # transformers 5.17 and 5.27 call it by different names.
        self._caches = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        if not self._caches:
            raise Diagnosis("cannot-run", "the model returns no cache, so answers cannot be sampled from it")
        return logits

    def keep(self, rows: Tensor) -> None:
        self._mask = self._mask[rows]
        self._encoded = None if self._encoded is None else self._encoded[rows]
        for cache in self._caches.values():
            cache.reorder_cache(rows)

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
