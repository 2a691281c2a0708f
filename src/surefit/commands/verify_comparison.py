"""Compares the two runs of `surefit verify`: their losses, their gradient norms and their weight updates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from surefit.checkpoint.state import StoredTensor
from surefit.checkpoint.store import CheckpointStore
from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.training.run_folder import RunFolder


class RelativeErrors(NamedTuple):
    """Errors relative to the single process. The error of a weight is relative to how far training moved it."""

    loss: float
    grad_norm: float
    weights: float


FP32_TOLERANCE = RelativeErrors(1e-4, 1e-4, 2e-2)
EIGHT_BIT_TOLERANCE = RelativeErrors(1e-2, 5e-2, 0.3)
HALF_TOLERANCE = RelativeErrors(2e-2, 0.1, 0.6)


@dataclass(frozen=True)
class Comparison:
    rows: list[tuple[int, float, float, float, float]]  # the step, then both losses, then both gradient norms
    errors: RelativeErrors
    tolerance: RelativeErrors
    worst_weight: str

    def table(self) -> str:
        lines = [f"{'step':>4}{'loss':>14}{'single_run':>14}{'grad_norm':>14}{'single_run':>14}"]
        lines += [f"{step:>4}" + "".join(f"{value:>14.7g}" for value in values) for step, *values in self.rows]
        return "\n".join([*lines, *self._findings()])

    def require_agreement(self) -> None:
        pairs = zip(self._findings(), self.errors, self.tolerance, strict=True)
        if over := [text for text, error, allowed in pairs if not error <= allowed]:
            hint = "train in another layout, and please report this with the config"
            if self.tolerance != FP32_TOLERANCE:
                hint = f"rounding errors can add up: try train.precision=fp32 and AdamW\nif it still differs, {hint}"
            diagnosis = Diagnosis("layouts-differ", "this layout changes the result", saw="\n".join(over), help=hint)
            diagnosis.during_training = True
            raise diagnosis

    def _findings(self) -> list[str]:
        names = "losses", "gradient norms", f"weight updates (worst in {self.worst_weight})"
        return [
            f"{name} {f'differ by {error:.1e}' if error else 'are identical'}; the tolerance is {allowed:.0e}"
            for name, error, allowed in zip(names, self.errors, self.tolerance, strict=True)
        ]


def compare(parallel_run: RunFolder, single_run: RunFolder) -> Comparison:
    pairs = list(zip(parallel_run.metrics.steps(), single_run.metrics.steps(), strict=True))
    rows = [(ours["step"], ours["loss"], base["loss"], ours["grad_norm"], base["grad_norm"]) for ours, base in pairs]
    # A policy-gradient loss, and perhaps a custom one, sums terms near 1 that cancel, so its error is relative to 1.
    objective = parallel_run.config().objective
    floors = {"loss": 1.0 if objective.new_tokens or objective.custom_code else 1e-12, "grad_norm": 1e-12}
    loss, norm = (
        max(abs(ours[key] - base[key]) / max(abs(base[key]), floor) for ours, base in pairs)
        for key, floor in floors.items()
    )
    last = rows[-1][0]
    weights, name = _worst_weight(_weights(single_run, 0), _weights(parallel_run, last), _weights(single_run, last))
    return Comparison(rows, RelativeErrors(loss, norm, weights), _tolerance(parallel_run.config()), name)


def _tolerance(config: Config) -> RelativeErrors:
    if config.train.precision != "fp32" or config.model.quantize == "int8":
        return HALF_TOLERANCE
    return EIGHT_BIT_TOLERANCE if config.optimizer.name == "adamw_8bit" else FP32_TOLERANCE


def _weights(folder: RunFolder, step: int) -> dict[str, StoredTensor]:
    return CheckpointStore(folder.checkpoints).at(step).weights()


def _worst_weight(
    start: dict[str, StoredTensor], found: dict[str, StoredTensor], expected: dict[str, StoredTensor]
) -> tuple[float, str]:
    """A weight that hardly moves is compared with the average movement, since its own is mostly rounding."""
    errors, moves, sizes = {}, {}, {}
    for name in expected:
        goal = expected[name].whole()
        errors[name] = float((found[name].whole() - goal).square().mean())
        moves[name] = float((start[name].whole() - goal).square().mean())
        sizes[name] = goal.numel()
    usual = sum(moves[name] * sizes[name] for name in sizes) / sum(sizes.values())
    return max((math.sqrt(errors[name] / max(moves[name], usual, 1e-30)), name) for name in sizes)
