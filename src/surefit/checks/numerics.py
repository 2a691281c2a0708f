"""Traces a value that is not finite to its module, rank and rows. Every rank takes part, and gets the same verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import liveness
from surefit.core.reporter import Reporter
from surefit.distributed.engine import Engine
from surefit.distributed.engines.base import Learner
from surefit.models.model import Model
from surefit.models.nan_trace import NanTrace

FP16_LIMIT = 65_504


class Finding(NamedTuple):
    rank: int
    place: str
    module: str
    in_gradient: bool


def not_finite(what: str, config: Config, engine: Engine) -> Diagnosis:
    """Return the diagnosis, and trace the value if a learner has recorded the rows in which it arose."""
    suspected = [(model, learner) for model, learner in engine.learners.items() if learner.non_finite]
    if not suspected:
        hint = "lower optimizer.lr, or choose a higher train.precision"
        return engine.hardware.with_fp32_remedy(Diagnosis("not-finite", f"{what} is not finite", help=hint))
    model, learner = suspected[0]
    assert isinstance(model, Model) and learner.non_finite
    rank, items = learner.non_finite
    findings = _replay(model, engine, learner)
    if findings:
        first = next((finding for finding in findings if finding.rank == rank), findings[0])
        rank, at = first.rank, f"{first.module}, on {_list_rows([finding.place for finding in [first, *findings]])}"
        saw = f"it first appears in {'the gradient of ' * first.in_gradient}that module's output"
    else:
        at, saw = _list_rows([str(item.place) for item in items]), "it did not recur when each row was replayed alone"
    if model.hardware.precision == "fp16":
        if findings and not first.in_gradient:
            saw = _describe_overflow(model, engine, learner, first)
        diagnosis = model.hardware.with_fp32_remedy(_overflow(config, at, f"{saw}\n{what} is not finite"))
    else:
        hint = "if the loss was rising, lower optimizer.lr; otherwise check those rows and that module's weights"
        diagnosis = Diagnosis("not-finite", f"{what} is not finite", at=at, saw=saw, help=hint)
    if engine.world.size > 1 and rank is not None:
        diagnosis.rank, diagnosis.at = rank, f"{diagnosis.at}, rank {rank}"
    return diagnosis


def check_range(evaluate: Callable[[], Any], config: Config, model: Model, engine: Engine, reporter: Reporter) -> None:
    """Look for activations that overflow fp16. A finite loss proves nothing, since models such as T5 clamp them."""
    trace, learner = NanTrace(), engine.learners[model]
    with trace.tracing(model.base):
        evaluate()
    overflowed = any(engine.world.gather("the range of the activations", bool(trace.origin)))
    if overflowed and (findings := _replay(model, engine, learner)):
        at = f"{findings[0].module}, on {_list_rows([finding.place for finding in findings])}"
        saw = _describe_overflow(model, engine, learner, findings[0])
        reporter.fail(model.hardware.with_fp32_remedy(_overflow(config, at, saw)))


def _replay(model: Model, engine: Engine, learner: Learner) -> list[Finding]:
    world, trace = engine.world, NanTrace()
    local: list[Finding] = []
    current: list[Any] = []

    def start_items(items: list[Any]) -> None:
        if current and trace.origin:
            local.append(Finding(world.rank, str(current[0].place), *trace.origin))
        trace.clear()
        current[:] = items

    with trace.tracing(model.base):
        learner.replay(start_items)
    start_items([])
    return [Finding(*finding) for each in world.gather("what a replay found", local) for finding in each]


def _describe_overflow(model: Model, engine: Engine, learner: Learner, finding: Finding) -> str:
    """Describe the size of the overflow, by replaying its row in bf16, which has the range of fp32."""
    trace, original = NanTrace(), model.hardware
    model.hardware = replace(original, precision="bf16")
    try:
        with trace.tracing(model.base):
            learner.replay(lambda _: None, only=lambda item: str(item.place) == finding.place)
    finally:
        model.hardware = original
    ranks = engine.world.gather("the size of the activations", trace.peaks)
    peaks = {name: max(each.get(name, 0.0) for each in ranks) for name in ranks[0]}
    if peaks.get(finding.module, 0.0) <= FP16_LIMIT:
        return "a value overflowed inside that module; the largest number in fp16 is 65,504"
    saw = f"that module gives an activation of {peaks[finding.module]:,.0f}; the largest number in fp16 is 65,504"
    linear = [name for name, layer in model.base.named_modules() if hasattr(layer, "in_features")]
    later = [name for name in linear if peaks.get(name, 0.0) > FP16_LIMIT and finding.module not in name]
    return saw + (f"\nfurther on, {later[0]} gives {peaks[later[0]]:,.0f}" if later else "")


def _overflow(config: Config, at: str, saw: str) -> Diagnosis:
    message, hint = f"{config.model.name} cannot be trained in fp16", "set train.precision to bf16 or fp32"
    hint += "; or if the loss was rising, lower optimizer.lr" * bool(liveness.begun and liveness.step)
    return Diagnosis("fp16-overflow", message, at=at, saw=saw, help=hint)


def _list_rows(places: Sequence[str]) -> str:
    """List up to four rows, and name their file only once."""
    places = list(dict.fromkeys(places))
    file = places[0].rsplit(" ", 2)[0] + " "
    more = f" and {len(places) - 4} more rows" if len(places) > 4 else ""
    return ", ".join([places[0], *(place.removeprefix(file) for place in places[1:4])]) + more
