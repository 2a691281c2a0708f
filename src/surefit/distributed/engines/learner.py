"""One module with its optimizer: all that is the same on every engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import OptimizerConfig
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note
from surefit.core.liveness import liveness
from surefit.distributed.interface import Cut, Item, NonFinite, Parameters, Site, Update, Work
from surefit.distributed.load_balance import MicroBatch, balance
from surefit.distributed.optim.loss_scale import LossScale
from surefit.distributed.optim.state_dict import OptimizerShard, load_optimizer_state, optimizer_state
from surefit.distributed.parallel_map import parallel_map, within_memory
from surefit.kernels.transfer import to_host

EXCHANGED_AT_ONCE = 1 << 22

Result = TypeVar("Result")
Backward = Callable[[Tensor], None]
Announce = Callable[[list[Any]], None]


class CallWrapper(nn.Module):
    """What an engine wraps. Whatever an objective does with the module happens inside one call of this."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner = module

    def forward(self, function: Callable[[], Result]) -> Result:
        return function()


class Learner(ABC):
    """Every rank makes the same calls, with the same arguments."""

    in_lockstep = False  # whether every forward or backward pass is a collective
    _wrapped: nn.Module
    _optimizer: Optimizer

    def __init__(self, site: Site, module: nn.Module, parameters: Parameters, config: OptimizerConfig) -> None:
        self.non_finite: NonFinite | None = None
        self.reached: set[str] = set()  # the weights that have had a gradient on this rank
        self._last: tuple[Work[Any], Backward | None, float]  # if there are suspects, the work that they are in
        self._own_norm = 0.0  # what `_gradient_norm` last gave
        self._site = site
        self._world = site.world
        self._module = module
        self._config = config
        self._shapes = {name: tuple(parameter.shape) for name, parameter in parameters().items()}
        self._scale = LossScale() if site.hardware.precision == "fp16" else None
        self._wrap(CallWrapper(module), parameters)

    def update(self, work: Work[Any], count: int, lr: float) -> Update:
        """One optimizer step on the summed loss divided once by `count`."""
        if not self._module.training:
            self._module.train()
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        while True:
            scale = self._scale.scale if self._scale else 1.0
            # Every engine averages gradients over the ranks.
            sums = self._summed(work, partial(self._backward, scale=scale), self._world.size / count)
            if not math.isfinite(sums["loss"]):
                return Update(sums, math.nan)
            liveness.enter("update")
            update = Update(sums, self._step(scale))
            if math.isfinite(update.grad_norm):
                if self._scale:
                    self._scale.succeeded()
                return update
            if not (self._scale and self._scale.lower()):
                self.non_finite = NonFinite(None, list(work.items))
                return update
            text = f"gradients overflowed in fp16; repeating the step at loss scale {self._scale.scale:g}"
            self._site.emit(Note(text))

    def measure(self, work: Work[Any]) -> dict[str, float]:
        """The sums alone, with no gradient and no dropout."""
        with self._inference():
            return self._summed(work, None, 0.0)

    def call(self, function: Callable[[], Result]) -> Result:
        with self._inference():
            return self._inside(function)

    def map(
        self,
        items: Sequence[Item],
        cut: Cut[Item],
        function: Callable[[list[Item]], list[Any]],
        as_in_training: bool = False,
    ) -> list[Any]:
        """A plain value for each item, from a function that uses the module on a micro-batch. There is no gradient.

        If the function gives tensors, they come back as lists, and the host waits for the device only once.
        """
        with self._inference():
            if as_in_training:
                self._module.train()
            in_lockstep = self._site.parallel.splits_weights
            return parallel_map(
                self._site, items, cut, lambda batch: self._inside(partial(function, batch)), in_lockstep
            )

    def snapshot(self) -> list[Tensor]:
        """A copy of this rank's part of the weights that are trained."""
        return [tensor.detach().clone() for tensor in self._live()]

    @contextmanager
    def restored(self, snapshot: list[Tensor]) -> Iterator[None]:
        """For passes without a gradient, the module is as it was then."""
        pairs = list(zip(self._live(), snapshot, strict=True))

        def exchange() -> None:
            with self._writing_weights():
                for pair in pairs:
                    _exchange(*pair)

        exchange()
        try:
            yield
        finally:
            exchange()

    def replay(self, announce: Announce, only: Callable[[Any], bool] | None = None) -> None:
        """Runs the latest work again an item at a time, and takes no step. `announce` gets each, or [] for a filler.

        Gradients are left behind, so the run must end afterwards. With `only`, those items alone run, and only forward.
        """
        work, backward, weight = self._last
        singly = Work(list(filter(only, work.items)), lambda share: [[item] for item in share], work.sums)
        backward = None if only else backward
        hand = balance(singly.items, singly.cut, self._world.size, self.in_lockstep)[self._world.rank]
        with nullcontext() if backward else self._inference():
            self._play(singly, hand, backward, weight, announce)

    @property
    def names(self) -> list[str]:
        """Of the weights that are trained."""
        return list(self._shapes)

    def copies(self) -> tuple[Mapping[str, Tensor], int]:
        """The weights of which other ranks hold a copy, and the lowest rank that holds the same."""
        return {}, self._world.rank

    def state(self) -> State[Piece]:
        state = optimizer_state(self._optimizer, self.shards(), self._config) if self._is_first_copy else State()
        return state.add("loss_scale", State(values=asdict(self._scale) if self._scale else {}))

    @torch.no_grad()
    def load_state(self, state: State[Stored]) -> None:
        weights = state.part("weights").tensors
        if odd := {(name, stored.shape) for name, stored in weights.items()} ^ set(self._shapes.items()):
            saw = f"{len(odd)} differences, such as {min(odd)[0]}"
            raise Diagnosis("bad-checkpoint", "the checkpoint's tensors are not this model's", saw=saw)
        load_optimizer_state(self._optimizer, self.shards(), self._config, state)
        if self._scale:
            self._scale = LossScale(**state.part("loss_scale").values)

    def close(self) -> None:
        """Lets go of the memory. The module is of no use afterwards."""
        del self._wrapped, self._optimizer

    @abstractmethod
    def _wrap(self, shell: CallWrapper, parameters: Parameters) -> None:
        """Sets `_wrapped` and `_optimizer`."""

    @abstractmethod
    def _step(self, scale: float) -> float:
        """Returns the gradient's norm. If that is finite, clips and steps. Either way, clears the gradients."""

    @abstractmethod
    def shards(self) -> list[OptimizerShard]:
        """What this rank's optimizer trains."""

    @abstractmethod
    def _live(self) -> list[Tensor]:
        """The trained tensors, or this rank's parts of them, from which the module computes."""

    def _inside(self, function: Callable[[], Result]) -> Result:
        results: list[Result] = []  # not as an output, which an engine would search for tensors
        self._wrapped(lambda: results.append(function()))
        return results[0]

    @property
    def _is_first_copy(self) -> bool:
        """False if a lower rank holds the same."""
        return True

    def _gradient_norm(self) -> Tensor:
        """This rank's part, times the loss scale, for an engine whose `_step` wants it read along with the sums."""
        return torch.zeros(())

    @contextmanager
    def _writing_weights(self) -> Iterator[None]:
        yield

    def _clear_gradients(self) -> None:
        self._optimizer.zero_grad()

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        yield

    def _backward(self, loss: Tensor, scale: float) -> None:
        (loss * scale).backward()

    @contextmanager
    def _inference(self) -> Iterator[None]:
        if self._module.training:
            self._module.eval()
        with torch.no_grad():
            yield

    def _summed(self, work: Work[Any], backward: Backward | None, weight: float) -> dict[str, float]:
        dealt = partial(balance, work.items, work.cut, self._world.size, self.in_lockstep)

        def play(hand: list[MicroBatch[Any]]) -> dict[str, list[float]]:
            sums = self._play(work, hand, backward, weight)
            norm = self._gradient_norm() if backward else torch.zeros(())
            self._own_norm, *values = to_host([norm, *sums.values()])  # the only wait for the device
            return dict(zip(sums, values, strict=True))

        hands, own = within_memory(self._site, dealt, play, self._start_over)
        ranks = self._world.gather("the sums of a step" if backward else "the sums of an evaluation", own)
        bad = (
            NonFinite(rank, hands[rank][at].items)
            for rank, theirs in enumerate(ranks)
            for at, loss in enumerate(theirs.get("loss", ()))
            if not math.isfinite(loss)
        )
        if not self.non_finite:
            self._last, self.non_finite = (work, backward, weight), next(bad, None)
        return {name: sum(sum(theirs.get(name, ())) for theirs in ranks) for name in ranks[0]}

    def _play(
        self,
        work: Work[Any],
        hand: list[MicroBatch[Any]],
        backward: Backward | None,
        weight: float,
        announce: Announce = lambda _: None,
    ) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for number, (items, counts) in enumerate(hand, 1):
            announce(items if counts else [])
            if backward:
                with self._micro_batch(last=number == len(hand)):
                    liveness.enter("forward")
                    sums = self._wrapped(partial(work.sums, self._module, items))
                    liveness.enter("backward")
                    backward(sums["loss"] * (weight if counts else 0.0))
            else:
                sums = self._wrapped(partial(work.sums, self._module, items))
            for name, value in sums.items() if counts else ():
                parts.setdefault(name, []).append(value.detach())
        return {name: torch.stack(values) for name, values in parts.items()}

    def _start_over(self) -> None:
        self._clear_gradients()
        torch.manual_seed(torch.initial_seed())  # the dropout of a run that had this cut from the start


def _exchange(live: Tensor, kept: Tensor) -> None:
    """An engine's shard is a view into its buffers, so its values move, a part at a time."""
    if isinstance(live, nn.Parameter):
        live.data, kept.data = kept.data, live.data
        return
    for one, other in zip(*(x.detach().view(-1).split(EXCHANGED_AT_ONCE) for x in (live, kept)), strict=True):
        held = one.clone()
        one.copy_(other)
        other.copy_(held)
