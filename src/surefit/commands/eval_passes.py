"""What one model makes of held-out examples: their loss, and its own answers to their prompts."""

from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from surefit.core.events import Emit, Working
from surefit.data.examples import IGNORED, Example, Prompt
from surefit.data.microbatches import Budget
from surefit.kernels.distribution import Distribution
from surefit.models.generation import Request, decode
from surefit.models.language_model import LanguageModel
from surefit.models.prompts import answer_text

TOKENS_AT_ONCE = 2048
TOKENS_CACHED, ANSWERS_AT_ONCE = 8192, 32
GREEDY = 1e-12  # a temperature


class Question(NamedTuple):
    prompt: Example
    reference: list[int] | None


def question_in(example: Example) -> Question | None:
    """Its last answer, and all that comes before. None if nothing does, as in raw text."""
    ids, labels = example.input_ids, example.labels
    if isinstance(example, Prompt):
        return Question(example.plain, None)
    if example.encoder_decoder:
        return Question(Example(ids, labels[:0], example.place, True), labels.tolist())
    end = np.flatnonzero(labels != IGNORED)[-1] + 1
    if not len(before := np.flatnonzero(labels[:end] == IGNORED)):
        return None
    start = before[-1] + 1
    return Question(Example(ids[:start], np.full(start, IGNORED, np.int32), example.place), ids[start:end].tolist())


def text_of(tokenizer: Any, ids: list[int], stops: Sequence[int]) -> str:
    return answer_text(tokenizer, list(takewhile(lambda token: token not in stops, ids)))


@torch.no_grad()
def mean_loss(model: LanguageModel, examples: Sequence[Example], emit: Emit) -> float:
    batches, total = Budget(TOKENS_AT_ONCE, model.packed, model.virtual_tokens).cut(examples), 0.0
    for done, batch in enumerate(batches):
        emit(Working("measuring the loss", done, len(batches)))
        total += float(model(batch).total)
    return total / sum(example.supervised(model.virtual_tokens) for example in examples)


@torch.no_grad()
def answers(model: LanguageModel, prompts: list[Example], stops: list[int], limit: int, emit: Emit) -> list[list[int]]:
    """Greedy, and in the prompts' order."""
    architecture, found = model.architecture, dict[int, list[int]]()

    def room(at: int) -> int:
        taken = 1 if architecture.encoder_decoder else prompts[at].tokens + model.virtual_tokens
        return (
            limit if architecture.rotary or not architecture.positions else min(limit, architecture.positions - taken)
        )

    for most, group in groupby(sorted(range(len(prompts)), key=lambda at: -prompts[at].tokens), room):
        waiting = list(group)
        while waiting:
            emit(Working("answering", len(found), len(prompts)))
            size = min(ANSWERS_AT_ONCE, 1 + TOKENS_CACHED // (prompts[waiting[0]].tokens + most))
            batch, waiting = waiting[:size], waiting[size:]
            requests = [Request(prompts[at], [(0,)], most) for at in batch]
            drawn = decode(model, requests, Distribution(GREEDY, tuple(stops)), lambda done: done)
            found |= {at: own[0].tokens for at, own in zip(batch, drawn, strict=True)}
    return [found[at] for at in range(len(prompts))]
