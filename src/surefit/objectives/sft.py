"""Supervised fine-tuning: cross-entropy on the supervised tokens."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor, nn

from surefit.checkpoints.state import Piece, State, Stored
from surefit.config import SftObjective
from surefit.data.examples import Example
from surefit.data.steps import random_keys
from surefit.engines import Work
from surefit.models.noise import Noise
from surefit.objectives.interface import Metrics, Objective, Setting


class Supervised(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        assert isinstance(setting.config.objective, SftObjective)
        self._learner = setting.engine.attach(setting.policy, setting.policy.trainable, setting.config.optimizer)
        self._config = setting.config.objective

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        count, alpha = self._count(examples), self._config.embedding_noise
        noise = (
            Noise(alpha, int(random_keys(1, self._setting.config.train.seed, 0, 0, 1, number)[0])) if alpha else None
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
        guessing = math.log(self._setting.policy.architecture.text.vocab_size)
        doubt = f", no better than guessing ({guessing:.2f}): the model is untrained, or these are not its tokens"
        return super().check_start(examples, probed) + doubt * (probed > 0.95 * guessing)

    def state(self) -> State[Piece]:
        return State[Piece]().add("policy", self._learner.state())

    def load_state(self, state: State[Stored]) -> None:
        self._learner.load_state(state.part("policy"))

    def _count(self, examples: Sequence[Example]) -> int:
        return sum(example.supervised(self._budget.virtual_tokens) for example in examples)

    def _training_loss(self, noise: Noise | None, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        total, each, balance = model(examples, self._config.label_smoothing, noise)
        return {"loss": total if balance is None else total + balance * len(each)}


def _held_out_loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
    return {"loss": model(examples).total}
