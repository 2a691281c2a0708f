"""Compares two trials of one config: their losses, their gradient norms, and how their weights moved."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from surefit.checkpoint.state import Stored
from surefit.checkpoint.store import CheckpointStore
from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.training.run_folder import RunFolder


class Gaps(NamedTuple):
    """Each relative to the plain process. That of a weight is relative to how far training moved it."""

    loss: float
    grad_norm: float
    weights: float


EXACT = Gaps(1e-4, 1e-4, 2e-2)
EIGHT_BIT = Gaps(1e-2, 5e-2, 0.3)
HALF_PRECISION = Gaps(2e-2, 0.1, 0.6)


@dataclass(frozen=True)
class Comparison:
    rows: list[tuple[int, float, float, float, float]]  # step, and the loss and the norm on each side
    gaps: Gaps
    tolerance: Gaps
    worst_weight: str

    def table(self) -> str:
        lines = [f"{'step':>4}{'loss':>14}{'plain':>14}{'grad_norm':>14}{'plain':>14}"]
        lines += [f"{step:>4}" + "".join(f"{value:>14.7g}" for value in values) for step, *values in self.rows]
        return "\n".join([*lines, *self._findings().values()])

    def require_agreement(self) -> None:
        pairs = zip(self._findings().values(), self.gaps, self.tolerance, strict=True)
        if over := [text for text, gap, allowed in pairs if not gap <= allowed]:
            hint = "train in another layout, and please report this with the config"
            if self.tolerance != EXACT:
                hint = f"rounding can grow: try train.precision=fp32 and AdamW\nif it still differs, {hint}"
            diagnosis = Diagnosis("layouts-differ", "this layout changes the result", saw="\n".join(over), help=hint)
            diagnosis.during_training = True
            raise diagnosis

    def _findings(self) -> dict[str, str]:
        names = "losses", "gradient norms", f"changes in weights (most in {self.worst_weight})"
        found = zip(names, self.gaps, self.tolerance, strict=True)
        return {name: f"{name} differ by {gap:.1e}; the tolerance is {allowed:.0e}" for name, gap, allowed in found}


def compare(laid_out: RunFolder, plain: RunFolder) -> Comparison:
    pairs = list(zip(laid_out.steps(), plain.steps(), strict=True))
    rows = [(ours["step"], ours["loss"], base["loss"], ours["grad_norm"], base["grad_norm"]) for ours, base in pairs]
    # A policy gradient's loss is a sum of terms near 1 that cancel, and so may a user's be.
    objective = laid_out.config().objective
    least = {"loss": 1.0 if objective.new_tokens or objective.custom_code else 1e-12, "grad_norm": 1e-12}
    loss, norm = (max(_gap(ours[key], base[key], size) for ours, base in pairs) for key, size in least.items())
    last = rows[-1][0]
    weights, name = _worst_weight(_weights(plain, 0), _weights(laid_out, last), _weights(plain, last))
    return Comparison(rows, Gaps(loss, norm, weights), _tolerance(laid_out.config()), name)


def _tolerance(config: Config) -> Gaps:
    if config.train.precision != "fp32" or config.model.quantize == "int8":
        return HALF_PRECISION
    return EIGHT_BIT if config.optimizer.name == "adamw_8bit" else EXACT


def _gap(found: float, expected: float, least: float) -> float:
    return abs(found - expected) / max(abs(expected), least)


def _weights(folder: RunFolder, step: int) -> dict[str, Stored]:
    return CheckpointStore(folder.checkpoints).at(step).weights()


def _worst_weight(start: dict[str, Stored], found: dict[str, Stored], expected: dict[str, Stored]) -> tuple[float, str]:
    """A weight that hardly moves is held to the usual movement, since its own is mostly rounding."""
    errors, moves, sizes = {}, {}, {}
    for name in expected:
        goal = expected[name].whole()
        errors[name] = float((found[name].whole() - goal).square().mean())
        moves[name] = float((start[name].whole() - goal).square().mean())
        sizes[name] = goal.numel()
    usual = sum(moves[name] * sizes[name] for name in sizes) / sum(sizes.values())
    return max((math.sqrt(errors[name] / max(moves[name], usual, 1e-30)), name) for name in sizes)
