"""What the loop asks of an objective."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from surefit.checkpoints.state import Piece, State, Stored
from surefit.config import Config
from surefit.data.examples import Example
from surefit.data.microbatches import Budget
from surefit.engines import Engine
from surefit.models.language import LanguageModel


@dataclass(frozen=True)
class Setting:
    """What an objective starts from. It loads any further models itself, and attaches them to the same engine."""

    config: Config
    policy: LanguageModel  # the model that will be exported
    engine: Engine
    budget: Budget


class Objective(Protocol):
    def step(self, examples: Sequence[Example], lr: float) -> dict[str, float]:
        """Turns one step's examples into one or more updates.

        Returns `loss`, `grad_norm`, `tokens`, `supervised_tokens`, and any metrics of its own.
        """

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> dict[str, float]:
        """Returns `eval_loss`, and any metrics of its own."""

    def state(self) -> State[Piece]:
        """The policy's goes under "policy", which is where the export takes its weights from."""

    def load_state(self, state: State[Stored]) -> None: ...
