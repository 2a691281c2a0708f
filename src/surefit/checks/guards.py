"""What is examined as a run goes. Each verdict rests on values that all ranks share, so they reach it together."""

import math
from collections.abc import Sequence
from pathlib import Path

from surefit.checkpoint.state import Piece, State
from surefit.checks.disk import lack_of_room
from surefit.checks.loss_runaway import RunawayCheck
from surefit.checks.model import is_finite
from surefit.checks.numerics import check_range, not_finite
from surefit.checks.replica_drift import drift
from surefit.checks.weight_updates import EffectCheck, UpdateCheck
from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import liveness
from surefit.data.examples import Example
from surefit.objectives import Objective

STEPS_BETWEEN_COMPARISONS = 10
FIXED_TOKENS = 192
ROWS_TRIED_IN_FP16 = 8
MEANINGS = {
    "loss": "loss",
    "grad_norm": "gradient",
    "eval_loss": "held-out loss",
    "value_loss": "critic's loss",
    "critic_grad_norm": "critic's gradient",
}


class Guards:
    """Made while the model is as it was loaded, so that a resumed run is held to the same start."""

    def __init__(self, objective: Objective) -> None:
        config, model, engine, corpus = objective.config, objective.policy, objective.engine, objective.config.corpus
        self._config = config
        self._engine = engine
        self._objective = objective
        self._reporter = reporter = engine.reporter
        liveness.enter("evaluation")
        sample = sorted((example for each in corpus.samples for example in each.examples), key=lambda e: e.tokens)
        if config.train.precision == "fp16":
            rows = sample[:: math.ceil(len(sample) / ROWS_TRIED_IN_FP16)]
            check_range(lambda: objective.probe_loss(rows), config, model, engine, reporter)
        self.fixed = _few(sample)
        self.first_loss = self.fixed_loss("before training")
        self.start = objective.check_start(self.fixed, self.first_loss)
        self._runaway = RunawayCheck(
            self.first_loss if objective.loss_falls else math.inf,
            lambda: self.fixed_loss(f"after step {liveness.step}"),
        )
        self._movement = UpdateCheck(engine, objective.learner, config)
        other = [_another(sample, self.fixed)]
        self._effect = EffectCheck(self.first_loss, lambda: objective.probe_loss(other), objective)

    def begin(self, resumed: bool) -> None:
        """Once any checkpoint has been loaded."""
        self._movement.begin(resumed)

    @property
    def may_have_diverged(self) -> bool:
        return self._runaway.is_suspected

    def fixed_loss(self, when: str) -> float:
        liveness.enter("evaluation")
        loss = self._objective.probe_loss(self.fixed)
        self.require_finite({"loss": loss}, when)
        return loss

    def require_finite(self, metrics: dict[str, float], when: str) -> None:
        for name, meaning in MEANINGS.items():
            if not math.isfinite(metrics.get(name, 0.0)):
                raise not_finite(f"the {meaning} {when}", self._config, self._engine)

    def after_step(self, step: int, metrics: dict[str, float], opening_loss: float) -> None:
        apart = drift(self._engine, step) if step % STEPS_BETWEEN_COMPARISONS == 1 else []
        idle = self._objective.had_nothing_to_learn(metrics)
        still, away = (
            self._movement.after(step, metrics, idle),
            self._runaway.after(step, metrics["loss"], opening_loss),
        )
        self._reporter.fail(*apart, *self._objective.faults(step, is_last=False), *still, *away)
        if self._effect.is_due(0.0 if idle else metrics["lr"] / self._config.rate):
            self._effect.judge(step, self.fixed_loss(f"after step {step}"))

    def before_save(self, step: int, state: State[Piece]) -> int:
        """Returns the checkpoint's size."""
        world, pieces = self._engine.world, state.tensors
        own = next((name for name, piece in pieces.items() if not is_finite(piece.values)), None)
        ranks = world.gather("the state to be saved", (own, sum(piece.values.nbytes for piece in pieces.values())))
        for rank, (name, _) in enumerate(ranks):
            if name:
                message = f"the state after step {step} is not finite, and was not saved"
                hint = "lower optimizer.lr, or turn on optimizer.clip; and set output to a new folder"
                raise Diagnosis("not-finite", message, at=name, help=hint, rank=rank if world.size > 1 else None)
        needed = sum(size for _, size in ranks)
        room = lack_of_room(Path(self._config.output), needed, "a checkpoint", world)
        self._reporter.fail(*drift(self._engine, step), *room)
        return needed

    def require_change(self, step: int) -> None:
        """The weights that are loaded, which are those of this step, must not be the ones that the run began with."""
        self._reporter.fail(*self._movement.since_start(step))

    def at_end(self, step: int) -> None:
        """Judges the whole run by the model and the state that are loaded, however many times it was resumed."""
        self._reporter.fail(*self._objective.faults(step, is_last=True))
        self.require_change(step)
        now = self.fixed_loss(f"after step {step}")
        self._runaway.at_end(step, now, self._reporter)
        self._effect.judge(step, now)


def _another(by_length: Sequence[Example], chosen: list[Example]) -> Example:
    """Returns the next in length after those chosen, or the nearest before them."""
    start = len(by_length) // 10
    return by_length[start + len(chosen) if start + len(chosen) < len(by_length) else max(0, start - 1)]


def _few(by_length: Sequence[Example]) -> list[Example]:
    """Short ones, though not the shortest, which may be odd rows."""
    start = len(by_length) // 10
    chosen = [by_length[start]]
    for example in by_length[start + 1 :]:
        if sum(each.tokens for each in chosen) + example.tokens > FIXED_TOKENS:
            break
        chosen.append(example)
    return chosen
