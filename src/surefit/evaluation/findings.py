"""Words what stands beside a verdict: missed labels, stopping, forgetting, near copies and a better checkpoint."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from surefit.evaluation.near_copies import NearCopies
from surefit.evaluation.statistics import FEWEST_ROWS, LEAST_LOSS_CHANGE, LOSS, Rows, digits_for, paired_difference
from surefit.evaluation.tasks import Task

Findings = list[dict[str, Any]]
LABELS_NAMED = 8
LEAST_STOP_RATE = 90
MOST_PERPLEXITY_RISE = 0.25
MOST_COPIED_SHARE = 0.1
PERCENT_RIGHT = ("accuracy", "exact match")


def _finding(kind: str, concern: bool, text: str, detail: str = "", **figures: Any) -> Findings:
    """Only `detail` may hold a user's labels or paths."""
    return [{"kind": kind, "concern": concern, "text": text, "detail": detail, **figures}]


def on_classes(classes: dict[str, dict[str, float]]) -> Findings:
    if not (missed := [label for label, each in classes.items() if not each["predicted"]]):
        return []
    text = f"The model never predicts {len(missed):,} of the {len(classes):,} labels."
    named = ", ".join(f"{label!r} ({classes[label]['rows']:,})" for label in missed[:LABELS_NAMED])
    detail = f"With their held-out rows: {named}{', …' * (len(missed) > LABELS_NAMED)}."
    return _finding("never predicted", True, text, detail, labels=missed)


def on_stopping(rates: dict[str, float] | None, answers: int, limit: int) -> Findings:
    if not rates:
        return []
    start, end = rates["base"], rates["run"]
    text = f"{end:.0f}% of {answers:,} answers stop within {limit:,} tokens; at the start {start:.0f}% did."
    return _finding("stopping", end < LEAST_STOP_RATE, text, start=start, end=end)


def on_general_text(before: Rows, after: Rows) -> Findings:
    if not before:
        return []
    change = paired_difference(before, after)

    def rise(nats: float) -> float:
        return math.expm1(min(nats, 100))

    ratio = rise(change.after - change.before)
    interval = " (95% interval {:+,.0%} to {:+,.0%})".format(*map(rise, change.interval)) if change.interval else ""
    is_concern = ratio > MOST_PERPLEXITY_RISE
    text = f"Perplexity on general text changed by {ratio:+,.0%}{interval}"
    text += ", so the model has lost some of its general ability." if is_concern else "."
    return _finding("general text", is_concern, text, start=change.before, end=change.after, interval=change.interval)


def on_near_copies(copies: NearCopies | None, task: Task | None, scores: Sequence[float]) -> Findings:
    if not copies:
        return []
    count, detail = len(copies.originals), ""
    trained = "a training row" if copies.is_complete else f"one of {copies.compared:,} sampled training examples"
    text = f"{f'{count:,}' if count else 'None'} of {copies.checked:,} held-out rows nearly repeat {trained}."
    if count:
        detail = "For example, {} is like {}.".format(*next(iter(copies.originals.items())))
        pairs = zip(task.questions, scores, strict=True) if task else ()
        if task and (rest := [score for question, score in pairs if question.prompt.place not in copies.originals]):
            text += f" On the other answers, the {task.metric} is {fmean(rest):.{digits_for(fmean(rest))}f}."
    return _finding("near copies", count > MOST_COPIED_SHARE * copies.checked, text, detail, rows=count)


def on_seen_rows(count: int, are_left_out: bool) -> Findings:
    text = f"The starting model was itself trained on {count:,} of the held-out examples, so "
    text += "those are left out of these scores." if are_left_out else "this comparison favours it."
    return _finding("seen by the start", not are_left_out, text, rows=count) if count else []


def on_checkpoints(curve: dict[int, float], exported: int, metric: str, rows: int, kept: Sequence[int]) -> Findings:
    """`curve` has the metric at each evaluation during training, on that many `rows`."""
    earlier = {step: value for step, value in curve.items() if 0 < step < exported}
    if exported not in curve or not earlier:
        text = "No earlier step was evaluated, so one may have been better; train.eval_every would show it."
        return _finding("earlier checkpoint", False, text, step=None) if max(curve, default=0) <= exported else []
    sign, last = -1 if metric == LOSS else 1, curve[exported]
    step = max(earlier, key=lambda step: (sign * earlier[step], step))
    if sign * (earlier[step] - last) <= LEAST_LOSS_CHANGE * abs(last):
        return _finding("earlier checkpoint", False, f"No earlier step had a better held-out {metric}.", step=None)
    digits = digits_for(last, earlier[step])
    text = f"Step {step:,} had a better held-out {metric}: {earlier[step]:.{digits}f}, against {last:.{digits}f}."
    if metric in PERCENT_RIGHT and round((earlier[step] - last) * rows / 100) < FEWEST_ROWS:
        return _finding("earlier checkpoint", False, f"{text} On {rows:,} rows, that may be chance.", step=step)
    if step in kept:
        detail = f"Its checkpoint is kept: give checkpoints/step-{step} of this run to eval or export."
    else:
        detail = "It has no checkpoint; with train.keep_best, a run exports its best step."
    return _finding("earlier checkpoint", True, text, detail, step=step)
