"""Samples answers in a batch, with a cache. A prompt runs once for all its answers, and one that has ended leaves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefit.core.liveness import liveness
from surefit.data.examples import Example
from surefit.data.places import Place
from surefit.kernels.cuda_graphs import Graphs
from surefit.kernels.distribution import Distribution, draw, noise_size
from surefit.kernels.transfer import to_device
from surefit.models.kv_cache import PlainRows, Rows, StaticRows
from surefit.models.language_model import LanguageModel

# How many tokens are queued on a device before the host waits to learn which answers have ended.
TOKENS_AHEAD = {"cuda": 16}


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


class Caching(NamedTuple):
    static: bool
    graphs: Graphs | None = None


PLAIN = Caching(static=False)


def decode(
    model: LanguageModel,
    requests: Sequence[Request],
    distribution: Distribution,
    all_done: Callable[[bool], bool],
    caching: Caching = PLAIN,
) -> list[list[Answer]]:
    """`all_done` hears now and then whether this batch is done. Until it agrees, the model goes on running."""
    device, (limit,) = model.hardware.device, {request.max_new_tokens for request in requests}
    streams = [np.random.PCG64(np.random.SeedSequence(seed)) for request in requests for seed in request.seeds]
    answers = [Answer([], []) for _ in streams]
    owners = [at for at, request in enumerate(requests) for _ in request.seeds]
    held = list(range(len(answers)))  # the answer in each row of the batch
    going, unread = set(held), list[Tensor]()
    with _rows(model, limit, caching) as rows:
        logits = rows.begin([request.prompt for request in requests], owners)
        for place in range(limit):
            liveness.tick()
            uniform = torch.from_numpy(_uniform([streams[at] for at in held], noise_size(logits.shape[1])))
            uniform = to_device(uniform, device) if device.type == "cuda" else uniform  # MPS has no float64
            places = torch.full((len(held),), place, device=device)
            tokens, log_probs = draw(distribution.shape(logits, places), uniform)
            unread.append(torch.stack([tokens.float(), log_probs], dim=1))  # fp32 is exact up to 16 million
            if place == limit - 1 or len(unread) == TOKENS_AHEAD.get(device.type, 1):
                for drawn in torch.stack(unread).tolist():
                    for at, (token, log_prob) in zip(held, drawn, strict=True):
                        if at in going:
                            answers[at].tokens.append(int(token))
                            answers[at].log_probs.append(log_prob)
                            if token in distribution.stops:
                                going.remove(at)
                unread.clear()
                if place == limit - 1 or all_done(not going):
                    break
                # One row stays, to keep other ranks company.
                if len(live := [row for row, at in enumerate(held) if at in going] or [0]) < len(held):
                    kept = rows.keep(live)
                    held, tokens = [held[row] for row in kept], tokens[to_device(torch.tensor(kept), device)]
            logits = rows.advance(tokens)
    in_order = iter(answers)
    return [[next(in_order) for _ in request.seeds] for request in requests]


def forced_logits(model: LanguageModel, prompts: list[Example], tokens: int, caching: Caching) -> Tensor:
    """Return the logits along answers that are given, by which two ways are compared. One row leaves on the way."""
    owners, device = [0, *range(len(prompts))], model.hardware.device
    held, words = list(range(len(owners))), prompts[0].input_ids.tolist()
    with _rows(model, tokens, caching) as rows:
        found = [rows.begin(prompts, owners)]
        for place in range(1, tokens):
            if place == 2:
                held = rows.keep(held[1:], at_once=True)
            logits = rows.advance(to_device(torch.tensor([words[(at + place) % len(words)] for at in held]), device))
            found.append(logits[to_device(torch.tensor([held.index(at) for at in range(1, len(owners))]), device)])
    return torch.cat(found)


@contextmanager
def _rows(model: LanguageModel, new_tokens: int, caching: Caching) -> Iterator[Rows]:
    with model.decoding() as run, nullcontext() if caching.static else model.unpacked():
        yield StaticRows(model, run, new_tokens, caching.graphs) if caching.static else PlainRows(model, run)


def _uniform(streams: list[np.random.PCG64], size: int) -> np.ndarray[Any, Any]:
    """From raw bits, whose stream NumPy keeps fixed between releases. Never 0 or 1."""
    return ((np.stack([stream.random_raw(size) for stream in streams]) >> 12) + 0.5) / 2**52
