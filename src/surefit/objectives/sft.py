"""Supervised fine-tuning: cross-entropy on the supervised tokens."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from surefit.checkpoints.state import Piece, State, Stored
from surefit.data.examples import Example
from surefit.engines import Work
from surefit.objectives.interface import Setting


class Supervised:
    def __init__(self, setting: Setting) -> None:
        self._learner = setting.engine.attach(setting.policy, setting.policy.trainable, setting.config.optimizer)
        self._budget = setting.budget
        self._smoothing = setting.config.objective.label_smoothing

    def step(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        count = self._count(examples)
        update = self._learner.update(Work(examples, self._budget.cut, self._training_loss), count, lr)
        return {
            "loss": update.sums["loss"] / count,
            "grad_norm": update.grad_norm,
            "tokens": sum(example.tokens for example in examples),
            "supervised_tokens": count,
        }

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> dict[str, float]:
        total, count = 0.0, 0
        for examples in batches:
            total += self._learner.measure(Work(examples, self._budget.cut, _held_out_loss))["loss"]
            count += self._count(examples)
        return {"eval_loss": total / count}

    def state(self) -> State[Piece]:
        return State[Piece]().add("policy", self._learner.state())

    def load_state(self, state: State[Stored]) -> None:
        self._learner.load_state(state.part("policy"))

    def _count(self, examples: Sequence[Example]) -> int:
        return sum(example.supervised(self._budget.virtual_tokens) for example in examples)

    def _training_loss(self, model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
        total, each, balance = model(examples, self._smoothing)
        return {"loss": total if balance is None else total + balance * len(each)}


def _held_out_loss(model: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
    return {"loss": model(examples).total}
