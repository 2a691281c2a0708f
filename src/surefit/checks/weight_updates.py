"""Checks that a run is learning: its weights move, and that changes what the model computes."""

from collections.abc import Callable

from surefit.checks.weight_sample import WeightSample
from surefit.config import PromptAdapter
from surefit.config.intervals import steps_in
from surefit.core.diagnoses import Diagnosis
from surefit.core.reporter import Reporter
from surefit.distributed.engine import Engine
from surefit.distributed.engines.base import Learner
from surefit.objectives.base import LEARNED_BY_HEART, Objective
from surefit.resolved_config import ResolvedConfig

MIN_CHANGE = 1e-9  # fp32 cannot add less than this to a weight of 0.02.
FULL_STEPS_BETWEEN_CHECKS = 10
NO_EFFECT, LITTLE_EFFECT = 2e-6, 1e-4  # These are relative changes in a loss.
RAISE_RATE_HELP = "raise optimizer.lr, optimizer.clip or adapter.alpha, and set output to a new folder"


def warn_of_optimizer_settings(config: ResolvedConfig, steps: int, reporter: Reporter) -> None:
    optimizer, lr = config.optimizer, config.rate
    highest = 1.0 if isinstance(config.adapter, PromptAdapter) else 0.1
    if optimizer.name != "sgd" and not 1e-8 < lr <= highest:
        reporter.warn(f"optimizer.lr is {lr:g}, and {optimizer.name} moves each weight by about that much in a step")
    if lr * optimizer.weight_decay > 0.05:
        reporter.warn(f"optimizer.weight_decay takes {lr * optimizer.weight_decay:.0%} of each weight in a step")
    if optimizer.decay_end is not None and not optimizer.min_lr_ratio and steps_in(optimizer.decay_end, steps) < steps:
        reporter.warn(f"the learning rate is 0 after optimizer.decay_end, before the run's {steps} steps are over")
    if steps_in(optimizer.warmup_steps, steps) > steps:
        reporter.warn("the run is shorter than optimizer.warmup_steps, so it never reaches optimizer.lr")


class UpdateCheck:
    """Checks that the weights move: when the steps' rates add up to `optimizer.lr`, and then at every ten times it."""

    def __init__(self, engine: Engine, policy: Learner, config: ResolvedConfig) -> None:
        """Sample the starting weights. Summing rates, and not counting steps, keeps a warmup from raising an alarm."""
        self._engine, self._policy = engine, policy
        self._clip, self._rate = config.optimizer.clip, config.rate
        self._decays_per_step = config.objective.updates_per_step if config.optimizer.weight_decay else 0
        self._start = WeightSample([policy])
        self._since: list[dict[str, float]] = []  # It has the metrics of each step since the last check.

    def begin(self, resumed: bool) -> None:
        self._has_moved = resumed
        self._earlier = WeightSample(self._engine.learners.values())

    def after(self, step: int, metrics: dict[str, float], idle: bool) -> list[Diagnosis]:
        """Record a step, and check the weights if that is due. An `idle` step had nothing to learn from."""
        self._since.append(metrics | {"idle": idle})
        full_steps = sum(each["lr"] for each in self._since) / self._rate
        if full_steps < (FULL_STEPS_BETWEEN_CHECKS if self._has_moved else 1):
            return []
        steps, now = self._since, WeightSample(self._engine.learners.values())
        moved = self._change(self._earlier, now, len(steps))
        self._earlier, self._since = now, []
        if sum(each["idle"] for each in steps) > len(steps) / 2:
            return []
        had_moved, self._has_moved = self._has_moved, True
        had_gradient = any(each["grad_norm"] for each in steps)  # Momentum can move weights with no gradient.
        if had_gradient and not moved < MIN_CHANGE:
            return []
        message = f"the weights have {'stopped learning' if had_moved else 'not moved'} by step {step}"
        return [self._diagnosis(message, moved, steps)]

    def since_start(self, step: int) -> list[Diagnosis]:
        """Refuse weights that equal the starting ones, whatever the warmup, idle steps or resumes."""
        if not (moved := self._change(self._start, WeightSample([self._policy]), step)) < MIN_CHANGE:
            return []
        return [self._diagnosis(f"the weights of step {step} are those that the run began with", moved, self._since)]

    def _change(self, earlier: WeightSample, now: WeightSample, steps: int) -> float:
        local = now.change_since(earlier, steps * self._decays_per_step)
        return max(self._engine.world.gather("how far the weights have moved", local))

    def _diagnosis(self, message: str, moved: float, steps: list[dict[str, float]]) -> Diagnosis:
        saw, hint = f"the largest change in a weight is {moved:.2g}", RAISE_RATE_HELP
        if steps:
            lr, loss, norm = (steps[-1][name] for name in ("lr", "loss", "grad_norm"))
            saw += f", at a learning rate of {lr:g}, a loss of {loss:.4g}, and a gradient norm of {norm:.3g}"
            saw += f" clipped to {self._clip:g}" * (0 < self._clip < norm)
            if not any(each["lr"] for each in steps):
                hint = "the learning rate was always 0: check optimizer.decay_end, and set output to a new folder"
            elif not any(each["grad_norm"] for each in steps):
                hint = "the loss does not depend on the trained weights: check the rows and adapter.targets"
        return Diagnosis("weights-still", message, saw=saw, help=hint)


class EffectCheck:
    """Checks that the moving weights change the loss, after ten steps' worth of `optimizer.lr` and at the end."""

    def __init__(self, first: float, measure_other: Callable[[], float], objective: Objective) -> None:
        """`first` is the probe examples' starting loss. It may recur by chance, so another example must confirm it."""
        self._first, self._other_first, self._measure_other = first, measure_other(), measure_other
        self._objective, self._reporter = objective, objective.engine.reporter
        self._has_warned = False

    def is_due(self, share_of_rate: float) -> bool:
        signal = self._objective.signal
        earlier, signal.full_steps = signal.full_steps, signal.full_steps + share_of_rate
        return earlier < FULL_STEPS_BETWEEN_CHECKS <= signal.full_steps

    def judge(self, step: int, now: float) -> None:
        """Compare the probe examples' loss, which is `now`, with their starting loss."""
        share = min(1.0, self._objective.signal.full_steps / FULL_STEPS_BETWEEN_CHECKS)
        if abs(self._first) < LEARNED_BY_HEART or not (share == 1 or self._objective.expects_early_loss_change):
            return
        if (change := abs(now / self._first - 1)) >= LITTLE_EFFECT:
            return
        scale = max(abs(self._other_first), abs(self._first))
        change = max(change, abs(self._measure_other() - self._other_first) / scale)
        saw = f"the loss of a few fixed training examples was {self._first:.6f}, and is now {now:.6f}"
        if change <= NO_EFFECT * share:
            message = f"{step} steps have not changed the model" if step > 1 else "step 1 has not changed the model"
            self._reporter.fail(Diagnosis("weights-still", message, saw=saw, help=RAISE_RATE_HELP))
        elif share == 1 and change < LITTLE_EFFECT and not self._has_warned:
            self._has_warned = True
            self._reporter.warn(f"by step {step} the model has hardly changed: {saw}; is optimizer.lr too low?")
