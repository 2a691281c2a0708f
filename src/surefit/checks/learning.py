"""That a run is learning: its weights move, and its loss does not run away."""

import statistics
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from surefit.config import Config, PromptAdapter
from surefit.diagnoses import Diagnosis
from surefit.engines import Engine
from surefit.events.gate import Gate

SAMPLED_WEIGHTS = 1 << 20
LEAST_MOVEMENT = 1e-9  # fp32 cannot add less than this to a weight of 0.02
FULL_STEPS_BETWEEN_LOOKS = 10
LEARNED_BY_HEART = 0.01
RECENT_STEPS = 8


def warn_of_rates(config: Config, steps: int, gate: Gate) -> None:
    optimizer = config.optimizer
    assert isinstance(optimizer.lr, float)
    highest = 1.0 if isinstance(config.adapter, PromptAdapter) else 0.1
    if optimizer.name != "sgd" and not 1e-8 < optimizer.lr <= highest:
        gate.warn(f"optimizer.lr is {optimizer.lr:g}, and {optimizer.name} moves each weight by about that in a step")
    if optimizer.lr * optimizer.weight_decay > 0.05:
        gate.warn(f"optimizer.weight_decay takes {optimizer.lr * optimizer.weight_decay:.0%} of each weight in a step")
    if optimizer.warmup_steps > steps:
        gate.warn("the run ends before optimizer.warmup_steps does, so it never reaches optimizer.lr")


class Movement:
    """Looks after one step's worth of the full rate, so that a warmup raises no alarm, and then after every ten."""

    def __init__(self, engine: Engine, config: Config) -> None:
        assert isinstance(config.optimizer.lr, float)
        self._engine = engine
        self._optimizer = config.optimizer
        self._rate = config.optimizer.lr
        self._earlier = self._sample()
        self._full_steps = 0.0
        self._has_moved = self._had_gradient = False

    def after(self, step: int, metrics: dict[str, float]) -> list[Diagnosis]:
        self._full_steps += metrics["lr"] / self._rate
        self._had_gradient |= bool(metrics["grad_norm"])
        if self._full_steps < (FULL_STEPS_BETWEEN_LOOKS if self._has_moved else 1):
            return []
        now = self._sample()
        own = float((now - self._earlier).abs().max()) if len(now) else 0.0
        moved = max(self._engine.site.world.gather("how far the weights have moved", own))
        # Without a gradient, decay and momentum may move them still.
        learns = self._had_gradient and not moved < LEAST_MOVEMENT
        self._earlier, self._full_steps, self._had_gradient = now, 0.0, False
        had_moved, self._has_moved = self._has_moved, True
        if learns or (had_moved and metrics["loss"] < LEARNED_BY_HEART):
            return []
        hint = "raise optimizer.lr or optimizer.clip, and set output to a new folder"
        if not metrics["grad_norm"]:
            hint = "the loss does not depend on the trained weights: look at the labels, and at adapter.targets"
        saw = (
            f"the largest change is {moved:.0e}, at a rate of {metrics['lr']:g}, a loss of {metrics['loss']:.4g}, "
            f"and a gradient norm of {metrics['grad_norm']:.3g}"
        ) + (f" clipped to {self._optimizer.clip:g}" if 0 < self._optimizer.clip < metrics["grad_norm"] else "")
        message = f"the weights have {'stopped learning' if had_moved else 'not moved'} by step {step}"
        return [Diagnosis("weights-still", message, saw=saw, help=hint)]

    def _sample(self) -> Tensor:
        tensors = [holding.tensor for learner in self._engine.learners.values() for holding in learner.holdings()]
        stride = sum(tensor.numel() for tensor in tensors) // SAMPLED_WEIGHTS | 1  # odd, so that it meets every column
        return torch.cat([tensor.detach().view(-1)[::stride] for tensor in tensors])


class Runaway:
    """A high loss may only mean harder data. So it prompts a look at fixed examples, whose first loss is known."""

    def __init__(self, first: float, measure: Callable[[], float]) -> None:
        self._first = first
        self._measure = measure
        self._limit = 1.5 * first + 1
        self._suspect_above = self._limit
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)

    @property
    def is_suspected(self) -> bool:
        return bool(self._recent) and self._recent[-1] > self._suspect_above

    def after(self, step: int, loss: float) -> list[Diagnosis]:
        """One bad step is a spike, from which runs recover."""
        self._recent.append(loss)
        recent = list(self._recent)
        lasting = len(recent) == RECENT_STEPS and min(statistics.median_low(recent), loss) > self._suspect_above
        steep = len(recent) >= 3 and min(recent[-3:]) > 3 * self._suspect_above
        if not (lasting or steep):
            return []
        found = self._confirmed(step, self._limit)
        self._suspect_above = max(self._suspect_above, statistics.median(recent)) * 1.25
        return found

    def at_end(self, step: int) -> list[Diagnosis]:
        """No step's loss shows what the last update did."""
        return self._confirmed(step, self._limit if self.is_suspected else 3 * self._limit)

    def _confirmed(self, step: int, limit: float) -> list[Diagnosis]:
        if (now := self._measure()) <= limit:
            return []
        saw = f"on fixed examples it has gone from {self._first:.3g} to {now:.3g}"
        saw += f"\nthe last steps had {', '.join(f'{loss:.3g}' for loss in self._recent)}" * bool(self._recent)
        hint = "lower optimizer.lr, or add optimizer.warmup_steps or optimizer.clip; and set output to a new folder"
        return [Diagnosis("loss-runaway", f"the loss has run away by step {step}", saw=saw, help=hint)]
