"""One process, one device. DDP and FSDP2 build on this, since they too leave the optimizer to us."""

import math

import torch
from torch import Tensor, nn

from surefit.checkpoints.state import State, Stored
from surefit.engines.holdings import Holding, Span
from surefit.engines.interface import Parameters
from surefit.engines.learner import Learner, Shell
from surefit.engines.optimizers import build_optimizer


class Single(Learner):
    def _wrap(self, shell: Shell, parameters: Parameters) -> None:
        self._wrapped = shell
        self._held: dict[str, Tensor] = dict(parameters())
        self._optimizer = build_optimizer(self._held, self._shapes, self._config)

    def _step(self, scale: float) -> float:
        for name, tensor in self._held.items():
            if tensor.grad is not None:
                self.reached.add(name)
            elif self._optimizer.state.get(tensor):
                tensor.grad = torch.zeros_like(tensor)  # an expert with no token in this step, as the engines see it
        grads = [tensor.grad for tensor in self._held.values() if tensor.grad is not None]
        if scale != 1:
            torch._foreach_div_(grads, scale)
        own = float(nn.utils.get_total_norm(grads)) if self._is_first_copy else 0.0
        norm, clip = math.hypot(*self._world.gather("the gradient's norm", own)), self._config.clip
        if math.isfinite(norm):
            if clip and norm > clip:
                torch._foreach_mul_(grads, clip / (norm + 1e-6))
            self._optimizer.step()
        self._clear_gradients()
        return norm

    def load_state(self, state: State[Stored]) -> None:
        super().load_state(state)
        self._optimizer.zero_grad()  # a gradient of zero, which DDP keeps, is not the same as none

    def _live(self) -> list[Tensor]:
        return list(self._held.values())

    def holdings(self) -> list[Holding]:
        return [Holding(held, [Span(name, self._shapes[name], 0, held.numel())]) for name, held in self._held.items()]
