"""One process, one device."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefit.checkpoints.store import State
from surefit.config import OptimizerConfig
from surefit.diagnoses import Diagnosis
from surefit.engines.interface import Learner, Parameters, Update, Work
from surefit.engines.optimizers import build_optimizer, load_optimizer_state, optimizer_state
from surefit.engines.scaling import LossScale
from surefit.events import Emit, Note
from surefit.models.hardware import Hardware


@dataclass(frozen=True)
class SingleEngine:
    hardware: Hardware
    emit: Emit

    def attach(self, module: nn.Module, parameters: Parameters, optimizer: OptimizerConfig) -> Learner:
        scale = LossScale() if self.hardware.precision == "fp16" else None
        return SingleLearner(module, parameters(), optimizer, scale, self.emit)


class SingleLearner:
    def __init__(
        self,
        module: nn.Module,
        parameters: dict[str, nn.Parameter],
        config: OptimizerConfig,
        scale: LossScale | None,
        emit: Emit,
    ) -> None:
        self._module = module
        self._parameters = parameters
        self._optimizer = build_optimizer(parameters, config)
        self._clip = config.clip
        self._scale = scale
        self._emit = emit

    def update(self, work: Work[Any], count: int, lr: float) -> Update:
        if not self._module.training:
            self._module.train()
        update = self._gradients(work, count)
        while self._scale and math.isfinite(update.sums["loss"]) and not math.isfinite(update.grad_norm):
            if not self._scale.lower():
                break
            self._emit(Note(f"gradients overflowed in fp16; repeating the step at loss scale {self._scale.scale:g}"))
            update = self._gradients(work, count)
        if math.isfinite(update.sums["loss"]) and math.isfinite(update.grad_norm):
            if self._clip and update.grad_norm > self._clip:
                torch._foreach_mul_(self._grads(), self._clip / (update.grad_norm + 1e-6))
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
            if self._scale:
                self._scale.succeeded()
        self._optimizer.zero_grad()
        return update

    @torch.no_grad()
    def measure(self, work: Work[Any]) -> dict[str, float]:
        if self._module.training:
            self._module.eval()
        return self._summed(work, lambda loss: None)

    def state(self) -> State:
        state = State().add("weights", State(dict(self._parameters)))
        state.add("optimizer", optimizer_state(self._optimizer, self._parameters))
        return state.add("loss_scale", State(values=asdict(self._scale) if self._scale else {}))

    @torch.no_grad()
    def load_state(self, state: State) -> None:
        weights = state.part("weights").tensors
        shapes = [{(name, tensor.shape) for name, tensor in side.items()} for side in (weights, self._parameters)]
        if odd := shapes[0] ^ shapes[1]:
            saw = f"{len(odd)} differences, such as {min(odd)[0]}"
            raise Diagnosis("bad-checkpoint", "the checkpoint's tensors are not this model's", saw=saw)
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name])
        load_optimizer_state(self._optimizer, self._parameters, state.part("optimizer"))
        if self._scale:
            self._scale = LossScale(**state.part("loss_scale").values)

    def _gradients(self, work: Work[Any], count: int) -> Update:
        self._optimizer.zero_grad()
        scale = self._scale.scale if self._scale else 1.0
        sums = self._summed(work, lambda loss: (loss * (scale / count)).backward())
        if self._scale:
            torch._foreach_div_(self._grads(), scale)
        return Update(sums, float(nn.utils.get_total_norm(self._grads())))

    def _summed(self, work: Work[Any], on_loss: Callable[[Tensor], object]) -> dict[str, float]:
        parts: dict[str, list[Tensor]] = {}
        for micro_batch in work.cut(work.items):
            sums = work.sums(self._module, micro_batch)
            on_loss(sums["loss"])
            for name, value in sums.items():
                parts.setdefault(name, []).append(value.detach())
        return {name: sum(torch.stack(values).tolist()) for name, values in parts.items()}

    def _grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
