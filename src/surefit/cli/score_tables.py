"""Lays out scores, confusion matrices and rankings as text."""

from collections.abc import Sequence
from typing import Any

from surefit.evaluation.ranking import Ranking
from surefit.evaluation.verdict import VERDICTS, commonest_mistakes, confusion_matrix, verdict_text

ROWS_SHOWN = 40


def table(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """The columns in `left` hold text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([(c.ljust if at in left else c.rjust)(widths[at]) for at, c in enumerate(row)] for row in rows)
    return "\n".join("   ".join(row).rstrip() for row in cells)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def result_text(result: dict[str, Any]) -> str:
    intervals = result.get("intervals")
    rows = [["", "base", "run", "95% interval of the change" * bool(intervals)]]
    for name, sides in result["scores"].items():
        interval = "{:+.4f} to {:+.4f}".format(*intervals[name]) if intervals and name in intervals else ""
        rows.append([name, _number(sides.get("base")), _number(sides.get("run")), interval])
    notes = [f"The loss is the mean over {result['examples']:,} examples."] if result.get("examples") else []
    if result.get("from_training"):
        notes.append(f"The rows that begin with '{result['from_training']}' were measured during training.")
    if answers := len(result["answers"]):
        scale = ", and their scores are out of 100" * (result.get("task") != "custom")
        notes.append(f"There are {answers:,} greedy answers of up to {result['max_new_tokens']:,} tokens{scale}.")
    notes += [f"BLEU: {result['bleu']}"] if "bleu" in result else []
    verdict = verdict_text(result["outcome"]) if result.get("outcome") else ""
    return "\n\n".join(filter(None, [table(rows), "\n".join(notes), *_breakdowns(result), verdict]))


def _breakdowns(result: dict[str, Any]) -> list[str]:
    tables = []
    for title, key, measure in (("label", "classes", "F1"), ("field", "fields", "accuracy")):
        if not (parts := result.get(key)):
            continue
        shown = list(parts) if len(parts) <= ROWS_SHOWN else sorted(parts, key=lambda n: parts[n][measure])[:ROWS_SHOWN]
        cells = ([f"{v:.1f}" if isinstance(v, float) else f"{v:,}" for v in parts[name].values()] for name in shown)
        text = table([[title, *parts[shown[0]]], *([name, *row] for name, row in zip(shown, cells, strict=True))])
        more = f"\nThese are the worst {ROWS_SHOWN} of {len(parts):,}; --json has them all."
        tables.append(text + more * (len(shown) < len(parts)))
    if matrix := confusion_matrix(result):
        columns, counts = matrix
        rows = [["right \\ predicted", *columns], *([label, *map(str, own)] for label, own in counts.items())]
        tables.append(table(rows))
    elif mistakes := commonest_mistakes(result):
        tables.append(table([["right", "predicted", "rows"], *([*pair, str(n)] for *pair, n in mistakes)], (0, 1)))
    return tables


def ranking_text(ranking: Ranking, verdicts: dict[str, str]) -> str:
    rows = [["run", ranking.metric, "against its start", "against the best"]]
    for each in ranking.ranks:
        rows.append([each.name, ranking.shown(each.value), VERDICTS.get(verdicts.get(each.name, ""), "-"), each.remark])
    return f"{table(rows, (0, 2, 3))}\n\n{ranking.basis}"


def comparison_text(results: dict[str, dict[str, Any]], ranking: Ranking | None) -> str:
    names = dict.fromkeys(name for result in results.values() for name in result["scores"])
    rows = [[name, *(_number(each["scores"].get(name, {}).get("run")) for each in results.values())] for name in names]
    verdicts = {name: result["outcome"]["verdict"] for name, result in results.items() if result.get("outcome")}
    ranked = (
        ranking_text(ranking, verdicts)
        if ranking
        else "The runs cannot be ranked, since their verdicts do not rest on the same measure."
    )
    hint = "\nTo compare them on the same rows, name a file with --data." * bool(ranking and not ranking.shared_rows)
    return f"{table([['', *results], *rows])}\n\n{ranked}{hint}"
