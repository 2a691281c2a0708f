"""What passes between an objective and an engine. How work is spread over micro-batches and ranks stays hidden."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

from surefit.config import ParallelConfig
from surefit.core.events import Emit
from surefit.core.world import World
from surefit.models.hardware import Hardware
from surefit.models.sharded_loading import ShardedLoader


class Sized(Protocol):
    @property
    def tokens(self) -> int: ...


Item = TypeVar("Item", bound=Sized)
Cut = Callable[[Sequence[Item]], list[list[Item]]]
Parameters = Callable[[], dict[str, nn.Parameter]]
# Gets the largest micro-batch of work that ran out of memory, and the error. Returns once a repeat would need less.
Relieve = Callable[[Sequence[Any], str], None]


@runtime_checkable
class Announcing(Protocol):
    """A `Relieve` that tells the supervisor its remedy beforehand, since a host that runs out kills the rank."""

    def announced(self, largest: Sequence[Any]) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Site:
    """Where an engine works."""

    parallel: ParallelConfig  # with every `auto` resolved
    world: World
    hardware: Hardware
    loader: ShardedLoader  # models are loaded through this
    emit: Emit
    relieve: Relieve


@dataclass(frozen=True)
class Work(Generic[Item]):
    """Items (examples, pairs, rollouts), how to cut them into micro-batches, and what to sum over each.

    `sums` gets the module and a micro-batch. An update follows the gradient of its "loss".
    """

    items: Sequence[Item]
    cut: Cut[Item]
    sums: Callable[[Any, list[Item]], dict[str, Tensor]]


@dataclass(frozen=True)
class Update:
    sums: dict[str, float]  # over all micro-batches and ranks
    grad_norm: float  # before clipping; if it or the loss is not finite, the weights were left alone


class NonFinite(NamedTuple):
    """The first micro-batch whose loss was not finite; or with no rank, the work whose gradient was not."""

    rank: int | None
    items: list[Any]
