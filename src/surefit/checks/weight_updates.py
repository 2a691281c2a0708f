"""That a run is learning: its weights move, and that changes what the model computes."""

from collections.abc import Callable

from surefit.checks.weight_sample import WeightSample
from surefit.config import Config, PromptAdapter
from surefit.config.intervals import steps_in
from surefit.core.diagnoses import Diagnosis
from surefit.core.reporter import Reporter
from surefit.distributed.engine import Engine
from surefit.distributed.engines.learner import Learner
from surefit.objectives.base import LEARNED_BY_HEART, Objective

LEAST_MOVEMENT = 1e-9  # fp32 cannot add less than this to a weight of 0.02
FULL_STEPS_BETWEEN_LOOKS = 10
NO_EFFECT, LITTLE_EFFECT = 2e-6, 1e-4  # relative changes in a loss
RAISE_RATE = "raise optimizer.lr, optimizer.clip or adapter.alpha, and set output to a new folder"


def warn_of_rates(config: Config, steps: int, reporter: Reporter) -> None:
    optimizer = config.optimizer
    assert isinstance(optimizer.lr, float)
    highest = 1.0 if isinstance(config.adapter, PromptAdapter) else 0.1
    if optimizer.name != "sgd" and not 1e-8 < optimizer.lr <= highest:
        reporter.warn(
            f"optimizer.lr is {optimizer.lr:g}, and {optimizer.name} moves each weight by about that in a step"
        )
    if optimizer.lr * optimizer.weight_decay > 0.05:
        reporter.warn(
            f"optimizer.weight_decay takes {optimizer.lr * optimizer.weight_decay:.0%} of each weight in a step"
        )
    if optimizer.decay_end is not None and not optimizer.min_lr_ratio and steps_in(optimizer.decay_end, steps) < steps:
        reporter.warn(
            f"the rate is 0 after optimizer.decay_end, which comes before the last of the run's {steps} steps"
        )
    if steps_in(optimizer.warmup_steps, steps) > steps:
        reporter.warn("the run ends before optimizer.warmup_steps does, so it never reaches optimizer.lr")


class UpdateCheck:
    """Looks after one step's worth of the full rate, so that a warmup raises no alarm, and then after every ten."""

    def __init__(self, engine: Engine, policy: Learner, config: Config) -> None:
        """It is made while the model is as it was loaded, which is what the whole run's movement is measured from."""
        assert isinstance(config.optimizer.lr, float)
        self._engine = engine
        self._policy = policy
        self._optimizer = config.optimizer
        self._rate = config.optimizer.lr
        self._decays_per_step = config.objective.updates_per_step if config.optimizer.weight_decay else 0
        self._start = WeightSample([policy])
        self._since: list[dict[str, float]] = []  # the steps since the latest look

    def begin(self, resumed: bool) -> None:
        self._has_moved = resumed
        self._earlier = WeightSample(self._engine.learners.values())

    def after(self, step: int, metrics: dict[str, float], idle: bool) -> list[Diagnosis]:
        """An `idle` step had nothing to learn."""
        self._since.append(metrics | {"idle": idle})
        full_steps = sum(each["lr"] for each in self._since) / self._rate
        if full_steps < (FULL_STEPS_BETWEEN_LOOKS if self._has_moved else 1):
            return []
        steps, now = self._since, WeightSample(self._engine.learners.values())
        moved = self._change(self._earlier, now, len(steps))
        self._earlier, self._since = now, []
        if sum(each["idle"] for each in steps) > len(steps) / 2:
            return []
        had_moved, self._has_moved = self._has_moved, True
        had_gradient = any(each["grad_norm"] for each in steps)  # without one, momentum may move them still
        if had_gradient and not moved < LEAST_MOVEMENT:
            return []
        message = f"the weights have {'stopped learning' if had_moved else 'not moved'} by step {step}"
        return [self._diagnosis(message, moved, steps)]

    def since_start(self, step: int) -> list[Diagnosis]:
        """No warmup, idle step or resume excuses a model that would be exported as it was loaded."""
        if not (moved := self._change(self._start, WeightSample([self._policy]), step)) < LEAST_MOVEMENT:
            return []
        return [self._diagnosis(f"the weights of step {step} are those that the run began with", moved, self._since)]

    def _change(self, earlier: WeightSample, now: WeightSample, steps: int) -> float:
        own = now.change_since(earlier, steps * self._decays_per_step)
        return max(self._engine.world.gather("how far the weights have moved", own))

    def _diagnosis(self, message: str, moved: float, steps: list[dict[str, float]]) -> Diagnosis:
        saw, hint = f"the largest change is {moved:.0e}", RAISE_RATE
        if steps:
            lr, loss, norm = (steps[-1][name] for name in ("lr", "loss", "grad_norm"))
            saw += f", at a rate of {lr:g}, a loss of {loss:.4g}, and a gradient norm of {norm:.3g}"
            saw += f" clipped to {self._optimizer.clip:g}" * (0 < self._optimizer.clip < norm)
            if not any(each["lr"] for each in steps):
                hint = "the rate was 0 throughout: look at optimizer.decay_end, and set output to a new folder"
            elif not any(each["grad_norm"] for each in steps):
                hint = "the loss does not depend on the trained weights: look at the rows, and at adapter.targets"
        return Diagnosis("weights-still", message, saw=saw, help=hint)


class EffectCheck:
    """Weights may move and change nothing. Looks after ten steps' worth of the full rate, and at the end."""

    def __init__(self, first: float, measure_other: Callable[[], float], objective: Objective) -> None:
        """`first` is the fixed examples' loss. It may return to that by chance, so another example must agree."""
        self._first = first
        self._measure_other = measure_other
        self._other_first = measure_other()
        self._objective = objective
        self._reporter = objective.engine.reporter
        self._has_warned = False

    def is_due(self, share_of_rate: float) -> bool:
        signal = self._objective.signal
        earlier, signal.full_steps = signal.full_steps, signal.full_steps + share_of_rate
        return earlier < FULL_STEPS_BETWEEN_LOOKS <= signal.full_steps

    def judge(self, step: int, now: float) -> None:
        """`now` is the loss of the fixed examples."""
        share = min(1.0, self._objective.signal.full_steps / FULL_STEPS_BETWEEN_LOOKS)
        if abs(self._first) < LEARNED_BY_HEART or not (share == 1 or self._objective.changes_model_at_once):
            return
        if (change := abs(now / self._first - 1)) >= LITTLE_EFFECT:
            return
        change = max(
            change, abs(self._measure_other() - self._other_first) / max(abs(self._other_first), abs(self._first))
        )
        saw = f"the loss of fixed examples was {self._first:.6f}, and is {now:.6f}"
        if change <= NO_EFFECT * share:
            message = f"{step} steps have not changed the model" if step > 1 else "step 1 has not changed the model"
            self._reporter.fail(Diagnosis("weights-still", message, saw=saw, help=RAISE_RATE))
        elif share == 1 and change < LITTLE_EFFECT and not self._has_warned:
            self._has_warned = True
            self._reporter.warn(f"by step {step} the model has hardly changed: {saw}; is optimizer.lr too low?")
