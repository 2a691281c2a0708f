"""What the loop and the checks ask of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Event
from surefit.core.reporter import Reporter
from surefit.data.examples import Example
from surefit.data.microbatches import Budget
from surefit.data.tokenization.vocabulary import Vocabulary
from surefit.distributed.engine import Engine, Update
from surefit.models.model import Model
from surefit.models.saved_model import ModelSource
from surefit.objectives.data_signal import DataSignal

LEARNED_BY_HEART = 0.01  # a loss

Metrics = dict[str, float]


@dataclass(frozen=True)
class Setting:
    """What an objective starts from. It loads any further models itself, and attaches them to the same engine."""

    config: Config
    policy: Model  # the model that will be exported
    engine: Engine
    budget: Budget
    reporter: Reporter
    vocabulary: Vocabulary
    stop_tokens: list[int]
    probes: list[Example]
    others: dict[str, ModelSource]  # the further models that the config names
    steps: int  # in the whole run
    fits_replica: bool = True  # whether the memory plan has room for the weights that sampling copies

    def budget_for(self, model: Model) -> Budget:
        return Budget(self.budget.tokens, model.packed, model.virtual_tokens, shares=model.shares)


class Objective(ABC):
    loss_falls: ClassVar = True  # so that one far above its start is a sign of ruin

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._budget = setting.budget
        self.signal = DataSignal()

    @abstractmethod
    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        """Turns one step's examples into one or more updates.

        Returns `loss`, `grad_norm`, `tokens`, `supervised_tokens`, and any metrics of its own.
        """

    @abstractmethod
    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        """Returns `eval_loss`, and any metrics of its own."""

    def state(self) -> State[Piece]:
        """A subclass adds its own. The policy's goes under "policy", where the export takes its weights from."""
        return State[Piece]().add("signal", self.signal.state())

    def load_state(self, state: State[Stored]) -> None:
        self.signal = DataSignal.of(state.part("signal"))

    def probe(self, examples: Sequence[Example]) -> float:
        """A loss that follows from the weights alone, by which the guards see what training has done."""
        return self.evaluate([examples])["eval_loss"]

    def check_start(self, examples: Sequence[Example], probed: float) -> str:
        """While the model is as it was loaded. Returns what was found, in words."""
        return f"the starting model's loss on {len(examples)} of the examples is {probed:.2f}"

    def rehearse(self, examples: Sequence[Example], heaviest: bool) -> Metrics:
        """A step that moves no weight."""
        return self.step(examples, 0.0)

    def had_nothing_to_learn(self, metrics: Metrics) -> bool:
        return metrics["loss"] < LEARNED_BY_HEART

    def news(self) -> list[Event]:
        """What users should see of the latest step, besides its metrics."""
        return []

    def faults(self, step: int, is_last: bool) -> list[Diagnosis]:
        """What only this objective can know to be wrong, after that step."""
        return self.signal.faults() if is_last else []

    def _counted(self, examples: Sequence[Example], update: Update, count: int) -> Metrics:
        return {
            "loss": update.sums["loss"] / count,
            "grad_norm": update.grad_norm,
            "tokens": sum(example.tokens for example in examples),
            "supervised_tokens": sum(example.supervised(self._budget.virtual_tokens) for example in examples),
        }
