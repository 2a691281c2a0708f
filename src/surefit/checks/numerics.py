"""Traces a value that is not finite to its module, rank and rows. Every rank takes part, and gets the same verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import liveness
from surefit.core.reporter import Reporter
from surefit.distributed.engine import Engine
from surefit.distributed.engines.learner import Learner
from surefit.models.model import Model
from surefit.models.nan_trace import NanTrace

FP16_LIMIT = 65_504


class Finding(NamedTuple):
    rank: int
    place: str
    module: str
    in_gradient: bool


def not_finite(what: str, config: Config, engine: Engine) -> Diagnosis:
    """Only work in which a learner has suspects can be traced."""
    suspected = [(model, learner) for model, learner in engine.learners.items() if learner.non_finite]
    if not suspected:
        hint = "lower optimizer.lr, or raise train.precision"
        return engine.hardware.overflowed(Diagnosis("not-finite", f"{what} is not finite", help=hint))
    model, learner = suspected[0]
    assert isinstance(model, Model) and learner.non_finite
    rank, items = learner.non_finite
    findings = _replay(model, engine, learner)
    if findings:
        first = next((finding for finding in findings if finding.rank == rank), findings[0])
        rank, at = first.rank, f"{first.module}, on {_rows([finding.place for finding in [first, *findings]])}"
        saw = f"it first shows in {'the gradient of ' * first.in_gradient}that module's output"
    else:
        at, saw = _rows([str(item.place) for item in items]), "no row gave it again when replayed alone"
    if model.hardware.precision == "fp16":
        if findings and not first.in_gradient:
            saw = _magnitude(model, engine, learner, first)
        diagnosis = model.hardware.overflowed(_overflow(config, at, f"{saw}\n{what} is not finite"))
    else:
        hint = "if the loss was rising, lower optimizer.lr; otherwise look at those rows and that module's weights"
        diagnosis = Diagnosis("not-finite", f"{what} is not finite", at=at, saw=saw, help=hint)
    if engine.world.size > 1 and rank is not None:
        diagnosis.rank, diagnosis.at = rank, f"{diagnosis.at}, rank {rank}"
    return diagnosis


def check_range(evaluate: Callable[[], Any], config: Config, model: Model, engine: Engine, reporter: Reporter) -> None:
    """For fp16, where a finite loss proves nothing: T5, for one, clamps what has overflowed."""
    trace, learner = NanTrace(), engine.learners[model]
    with trace.following(model.base):
        evaluate()
    overflowed = any(engine.world.gather("the range of the activations", bool(trace.origin)))
    if overflowed and (findings := _replay(model, engine, learner)):
        at = f"{findings[0].module}, on {_rows([finding.place for finding in findings])}"
        reporter.fail(model.hardware.overflowed(_overflow(config, at, _magnitude(model, engine, learner, findings[0]))))


def _replay(model: Model, engine: Engine, learner: Learner) -> list[Finding]:
    world, trace = engine.world, NanTrace()
    own: list[Finding] = []
    current: list[Any] = []

    def announce(items: list[Any]) -> None:
        if current and trace.origin:
            own.append(Finding(world.rank, str(current[0].place), *trace.origin))
        trace.clear()
        current[:] = items

    with trace.following(model.base):
        learner.replay(announce)
    announce([])
    return [Finding(*finding) for theirs in world.gather("what a replay found", own) for finding in theirs]


def _magnitude(model: Model, engine: Engine, learner: Learner, finding: Finding) -> str:
    """Measured in bf16, which has the range of fp32."""
    trace, narrow = NanTrace(), model.hardware
    model.hardware = replace(narrow, precision="bf16")
    try:
        with trace.following(model.base):
            learner.replay(lambda _: None, only=lambda item: str(item.place) == finding.place)
    finally:
        model.hardware = narrow
    ranks = engine.world.gather("the size of the activations", trace.peaks)
    peaks = {name: max(theirs.get(name, 0.0) for theirs in ranks) for name in ranks[0]}
    if peaks.get(finding.module, 0.0) <= FP16_LIMIT:
        return "an overflow inside that module; fp16 ends at 65,504"
    saw = f"an activation of {peaks[finding.module]:,.0f}; fp16 ends at 65,504"
    linear = [name for name, layer in model.base.named_modules() if hasattr(layer, "in_features")]
    later = [name for name in linear if peaks.get(name, 0.0) > FP16_LIMIT and finding.module not in name]
    return saw + (f"\nfurther on, {later[0]} gives {peaks[later[0]]:,.0f}" if later else "")


def _overflow(config: Config, at: str, saw: str) -> Diagnosis:
    message, hint = f"{config.model.name} cannot be trained in fp16", "set train.precision to bf16 or fp32"
    hint += "; or if the loss was rising, lower optimizer.lr" * bool(liveness.begun and liveness.step)
    return Diagnosis("fp16-overflow", message, at=at, saw=saw, help=hint)


def _rows(places: Sequence[str]) -> str:
    """A file is named once."""
    places = list(dict.fromkeys(places))
    file = places[0].rsplit(" ", 2)[0] + " "
    return ", ".join([places[0], *(place.removeprefix(file) for place in places[1:4])]) + (
        f" and {len(places) - 4} more rows" if len(places) > 4 else ""
    )
