"""Supervised fine-tuning: cross-entropy on the supervised tokens."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import SFTConfig
from surefit.data.examples import Example
from surefit.data.steps import random_keys
from surefit.distributed.engine import Work
from surefit.models.neftune import NEFTune
from surefit.objectives.base import Metrics, Objective, Setting

NEAR_GUESSING = 0.95  # of the loss of a uniform guess
PLAIN_TEXT = "It was a cold day in the middle of the winter, and the children were on their way home from school."


class SFT(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        assert isinstance(setting.config.objective, SFTConfig)
        self._learner = setting.engine.attach(setting.policy, setting.policy.trainable, setting.config.optimizer)
        self._config = setting.config.objective

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        count, alpha = self._count(examples), self._config.embedding_noise
        noise = (
            NEFTune(alpha, int(random_keys(1, self._setting.config.train.seed, 0, 0, 1, number)[0])) if alpha else None
        )
        update = self._learner.update(Work(examples, self._budget.cut, partial(self._training_loss, noise)), count, lr)
        return self._counted(examples, update, count)

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        total, count = 0.0, 0
        for examples in batches:
            total += self._learner.measure(Work(examples, self._budget.cut, _held_out_loss))["loss"]
            count += self._count(examples)
        return {"eval_loss": total / count}

    def check_start(self, examples: Sequence[Example], probed: float) -> str:
        """A trained model may find its answers unlikely, as it does bare labels, so their loss alone proves nothing."""
        found, guessing = super().check_start(examples, probed), math.log(self._vocabulary_size)
        if probed <= NEAR_GUESSING * guessing:
            return found
        whole = [each if each.encoder_decoder else replace(each, labels=each.input_ids) for each in examples]
        if self.probe(whole) <= NEAR_GUESSING * guessing:
            return found
        doubt = f"{found}, no better than guessing ({guessing:.2f})"
        plain = self._plain_text(examples[0])
        if plain and (loss := self.probe([plain])) > NEAR_GUESSING * guessing:
            return f"{doubt}, and on plain text it is {loss:.2f}: the model is untrained or damaged"
        return f"{doubt}: these may not be its tokens" if self._setting.config.data.format == "tokens" else found

    @property
    def _vocabulary_size(self) -> int:
        return int(self._setting.policy.architecture.text.vocab_size)

    def _plain_text(self, like: Example) -> Example | None:
        """Returns a sentence to continue, or for an encoder-decoder to repeat; or None if the model cannot spell it."""
        tokenizer, length = self._setting.vocabulary.tokenizer, int(self._setting.config.data.max_length)
        ids = np.array(tokenizer.encode(PLAIN_TEXT)[:length], np.int32)
        if len(ids) < 2 or ids.max() >= self._vocabulary_size:
            return None
        return Example(ids, ids, like.place, like.encoder_decoder)

    def state(self) -> State[Piece]:
        return super().state().add("policy", self._learner.state())

    def load_state(self, state: State[Stored]) -> None:
        super().load_state(state)
        self._learner.load_state(state.part("policy"))

    def _count(self, examples: Sequence[Example]) -> int:
        return sum(example.supervised(self._budget.virtual_tokens) for example in examples)

    def _training_loss(self, noise: NEFTune | None, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        total, each, balance = model(examples, self._config.label_smoothing, noise)
        return {"loss": total if balance is None else total + balance * len(each)}


def _held_out_loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
    return {"loss": model(examples).total}
