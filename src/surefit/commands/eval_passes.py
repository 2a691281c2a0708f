"""Runs one model over evaluation examples, to measure their loss and to answer their prompts."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import torch

from surefit.core.events import Emit, Working
from surefit.data.examples import Example, Prompt
from surefit.kernels.distribution import Distribution
from surefit.models.generation import Request, generate
from surefit.models.language_model import LanguageModel
from surefit.models.prompts import answer_text

MICRO_BATCH_TOKENS = 2048
KV_CACHE_TOKENS, MAX_BATCH_SIZE = 8192, 32


class Question(NamedTuple):
    prompt: Example
    reference: list[int] | None


def question_in(example: Example) -> Question | None:
    """Split an example into its last answer and all that precedes it. Return None for raw text, which has no prompt."""
    if isinstance(example, Prompt):
        return Question(example.plain, None)
    if not (split := example.layout.split_last_answer(example.input_ids, example.labels)):
        return None
    return Question(Example.unanswered(split[0], example.place, example.layout), split[1].tolist())


def text_of(tokenizer: Any, ids: list[int], stops: Sequence[int]) -> str:
    return answer_text(tokenizer, list(takewhile(lambda token: token not in stops, ids)))


@torch.no_grad()
def mean_loss(model: LanguageModel, examples: Sequence[Example], emit: Emit) -> float:
    batches, total = model.micro_batches(examples, MICRO_BATCH_TOKENS), 0.0
    for done, batch in enumerate(batches):
        emit(Working("measuring the loss", done, len(batches)))
        total += float(model(batch).total)
    return total / sum(model.inputs.supervised(examples))


@torch.no_grad()
def answers(model: LanguageModel, prompts: list[Example], stops: list[int], limit: int, emit: Emit) -> list[list[int]]:
    """Return the greedy answer to each prompt, in order. Prompts of similar length are batched together."""
    found: dict[int, list[int]] = {}

    def room(at: int) -> int:
        return model.inputs.room_to_answer(prompts[at], limit)

    for max_tokens, group in groupby(sorted(range(len(prompts)), key=lambda at: -prompts[at].tokens), room):
        waiting = list(group)
        while waiting:
            emit(Working("answering", len(found), len(prompts)))
            size = min(MAX_BATCH_SIZE, 1 + KV_CACHE_TOKENS // (prompts[waiting[0]].tokens + max_tokens))
            batch, waiting = waiting[:size], waiting[size:]
            requests = [Request(prompts[at], [(0,)], max_tokens) for at in batch]
            generated = generate(model, requests, Distribution(0, tuple(stops)))
            found |= {at: samples[0].tokens for at, samples in zip(batch, generated, strict=True)}
    return [found[at] for at in range(len(prompts))]
