"""What an objective asks of an engine. How the work is spread over micro-batches and ranks stays behind this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor, nn

from surefit.checkpoints.store import State
from surefit.config import OptimizerConfig

Item = TypeVar("Item")
Parameters = Callable[[], dict[str, nn.Parameter]]


@dataclass(frozen=True)
class Work(Generic[Item]):
    """Items (examples, pairs, rollouts), how to cut them into micro-batches, and what to sum over each.

    `sums` gets the engine's wrapped module and a micro-batch. An update follows the gradient of its "loss".
    """

    items: Sequence[Item]
    cut: Callable[[Sequence[Item]], list[list[Item]]]
    sums: Callable[[nn.Module, list[Item]], dict[str, Tensor]]


@dataclass(frozen=True)
class Update:
    sums: dict[str, float]  # over all micro-batches and ranks
    grad_norm: float  # before clipping; if it or the loss is not finite, the weights were left alone


class Learner(Protocol):
    """One module with its optimizer. Every rank makes the same calls, with the same arguments."""

    def update(self, work: Work[Any], count: int, lr: float) -> Update:
        """One optimizer step on the summed loss divided once by `count`."""

    def measure(self, work: Work[Any]) -> dict[str, float]:
        """The sums alone, with no gradient and no dropout."""

    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


class Engine(Protocol):
    def attach(self, module: nn.Module, parameters: Parameters, optimizer: OptimizerConfig) -> Learner:
        """`parameters` is called once the module is wrapped, since sharding replaces them."""
