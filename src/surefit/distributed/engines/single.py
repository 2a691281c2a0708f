"""Trains in one process on one device. DDP and FSDP2 build on this, since they too leave the optimizer to us."""

import math

import torch
from torch import Tensor

from surefit.checkpoint.state import State, StoredTensor
from surefit.distributed.engine import Parameters
from surefit.distributed.engines.base import CallWrapper, Learner
from surefit.distributed.optim.build import build_optimizer
from surefit.distributed.optim.state_dict import OptimizerShard, Span


class SingleDeviceLearner(Learner):
    def _wrap(self, wrapper: CallWrapper, parameters: Parameters) -> None:
        self._wrapped = wrapper
        self._held: dict[str, Tensor] = dict(parameters())
        self._optimizer = build_optimizer(self._held, self._shapes, self._config)

    def _gradient_norm(self) -> Tensor:
        for name, tensor in self._held.items():
            if tensor.grad is not None:
                self.got_gradient.add(name)
            elif self._optimizer.state.get(tensor):
                tensor.grad = torch.zeros_like(tensor)  # The other engines give an unused expert a zero gradient too.
        if not (self._engine.dims.is_first_replica and (groups := self._gradients())):
            return torch.zeros(())
        norms = [norm for grads in groups for norm in torch._foreach_norm(grads, 2, dtype=torch.float32)]
        return torch.linalg.vector_norm(torch.stack(norms))

    def _gradients(self) -> list[list[Tensor]]:
        """Group the gradients by type, since torch launches a kernel for each tensor of a list that mixes types."""
        groups: dict[torch.dtype, list[Tensor]] = {}
        for tensor in self._held.values():
            if tensor.grad is not None:
                groups.setdefault(tensor.grad.dtype, []).append(tensor.grad)
        return list(groups.values())

    def _step(self, scale: float) -> float:
        norm, clip = math.hypot(*self._world.gather("the gradient's norm", self._own_norm / scale)), self._config.clip
        if math.isfinite(norm):
            factor = (clip / (norm + 1e-6) if clip and norm > clip else 1.0) / scale
            for grads in self._gradients() if factor != 1 else ():
                torch._foreach_mul_(grads, factor)
            self._optimizer.step()
        self._clear_gradients()
        return norm

    def load_state(self, state: State[StoredTensor]) -> None:
        super().load_state(state)
        self._optimizer.zero_grad()  # a gradient of zero, which DDP keeps, is not the same as none

    def _live(self) -> list[Tensor]:
        return list(self._held.values())

    def _first_row(self, name: str) -> int:
        """Return the row of the whole weight at which this rank's part starts."""
        return 0

    def shards(self) -> list[OptimizerShard]:
        def span(name: str, held: Tensor) -> Span:
            start = self._first_row(name) * math.prod(self._shapes[name][1:])
            return Span(name, self._shapes[name], start, start + held.numel())

        return [OptimizerShard(held, [span(name, held)]) for name, held in self._held.items()]
