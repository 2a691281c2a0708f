"""That a run is learning: its weights move, and that changes what the model computes."""

import math

import torch
from torch import Tensor

from surefit.config import Config, PromptAdapter
from surefit.config.spans import steps_in
from surefit.diagnoses import Diagnosis
from surefit.engines import Engine
from surefit.events.gate import Gate
from surefit.objectives.interface import LEARNED_BY_HEART

SAMPLED_WEIGHTS = 1 << 20
LEAST_MOVEMENT = 1e-9  # fp32 cannot add less than this to a weight of 0.02
FULL_STEPS_BETWEEN_LOOKS = 10
NO_EFFECT, LITTLE_EFFECT = 2e-6, 1e-4  # relative changes in a loss
RAISE_RATE = "raise optimizer.lr, optimizer.clip or adapter.alpha, and set output to a new folder"


def warn_of_rates(config: Config, steps: int, gate: Gate) -> None:
    optimizer = config.optimizer
    assert isinstance(optimizer.lr, float)
    highest = 1.0 if isinstance(config.adapter, PromptAdapter) else 0.1
    if optimizer.name != "sgd" and not 1e-8 < optimizer.lr <= highest:
        gate.warn(f"optimizer.lr is {optimizer.lr:g}, and {optimizer.name} moves each weight by about that in a step")
    if optimizer.lr * optimizer.weight_decay > 0.05:
        gate.warn(f"optimizer.weight_decay takes {optimizer.lr * optimizer.weight_decay:.0%} of each weight in a step")
    if optimizer.decay_end is not None and not optimizer.min_lr_ratio and steps_in(optimizer.decay_end, steps) < steps:
        gate.warn(f"the rate is 0 after optimizer.decay_end, which comes before the last of the run's {steps} steps")
    if steps_in(optimizer.warmup_steps, steps) > steps:
        gate.warn("the run ends before optimizer.warmup_steps does, so it never reaches optimizer.lr")


class Movement:
    """Looks after one step's worth of the full rate, so that a warmup raises no alarm, and then after every ten."""

    def __init__(self, engine: Engine, config: Config, resumed: bool) -> None:
        assert isinstance(config.optimizer.lr, float)
        self._engine = engine
        self._optimizer = config.optimizer
        self._rate = config.optimizer.lr
        self._has_moved = resumed
        self._earlier = self._sample()
        self._since: list[dict[str, float]] = []  # the steps since that sample

    def after(self, step: int, metrics: dict[str, float], idle: bool) -> list[Diagnosis]:
        """An `idle` step had nothing to learn."""
        self._since.append(metrics | {"idle": idle})
        full_steps = sum(each["lr"] for each in self._since) / self._rate
        if full_steps < (FULL_STEPS_BETWEEN_LOOKS if self._has_moved else 1):
            return []
        steps, now = self._since, self._sample()
        moved = max(self._engine.site.world.gather("how far the weights have moved", self._change(now)))
        self._earlier, self._since = now, []
        if sum(each["idle"] for each in steps) > len(steps) / 2:
            return []
        had_moved, self._has_moved = self._has_moved, True
        had_gradient = any(each["grad_norm"] for each in steps)  # without one, momentum may move them still
        if had_gradient and not moved < LEAST_MOVEMENT:
            return []
        hint = (
            RAISE_RATE if had_gradient else "the loss does not depend on the trained weights: look at adapter.targets"
        )
        saw = (
            f"the largest change is {moved:.0e}, at a rate of {metrics['lr']:g}, a loss of {metrics['loss']:.4g}, "
            f"and a gradient norm of {metrics['grad_norm']:.3g}"
        ) + (f" clipped to {self._optimizer.clip:g}" if 0 < self._optimizer.clip < metrics["grad_norm"] else "")
        message = f"the weights have {'stopped learning' if had_moved else 'not moved'} by step {step}"
        return [Diagnosis("weights-still", message, saw=saw, help=hint)]

    def _change(self, now: Tensor) -> float:
        """The largest that weight decay, with its rounding, does not explain."""
        change = (now - self._earlier).abs()
        if decay := self._optimizer.weight_decay:
            decayed = self._earlier * math.prod(1 - each["lr"] * decay for each in self._since)
            rounding = now.abs() * torch.finfo(torch.float32).eps * (1 + len(self._since))
            change = change.minimum((now - decayed).abs() - rounding).clamp_min(0)
        return float(change.max()) if len(change) else 0.0

    def _sample(self) -> Tensor:
        tensors = [holding.tensor for learner in self._engine.learners.values() for holding in learner.holdings()]
        stride = sum(tensor.numel() for tensor in tensors) // SAMPLED_WEIGHTS | 1  # odd, so that it meets every column
        return torch.cat([tensor.detach().view(-1)[::stride] for tensor in tensors])


class Effect:
    """Weights may move and change nothing. Looks once: after ten steps' worth of the full rate, or at the end."""

    def __init__(self, first: float, config: Config, resumed: bool) -> None:
        assert isinstance(config.optimizer.lr, float)
        self._first = first
        self._rate = config.optimizer.lr
        self._full_steps = 0.0
        self._is_over = resumed or first < LEARNED_BY_HEART

    def is_due(self, lr: float) -> bool:
        self._full_steps += lr / self._rate
        return not self._is_over and self._full_steps >= FULL_STEPS_BETWEEN_LOOKS

    def judge(self, step: int, now: float, gate: Gate) -> None:
        """`now` is the loss of the fixed examples."""
        if self._is_over or self._full_steps < 1:
            return
        self._is_over, change = True, abs(now / self._first - 1)
        saw = f"the loss of fixed examples was {self._first:.6f}, and is {now:.6f}"
        if change < NO_EFFECT and self._full_steps >= FULL_STEPS_BETWEEN_LOOKS:
            gate.fail(Diagnosis("weights-still", f"{step} steps have not changed the model", saw=saw, help=RAISE_RATE))
        elif change < LITTLE_EFFECT:
            gate.warn(f"by step {step} the model has hardly changed: {saw}; is optimizer.lr too low?")
