"""Ranks several runs by their held-out scores, and says which of the differences are noise."""

from typing import Any, NamedTuple

from surefit.evaluation.statistics import LOSS, Difference, digits_for, mean, paired_difference, unpaired_difference

LEAST_SHARED = 0.5  # Runs that have a smaller share of their rows in common are compared as independent samples.


class Rank(NamedTuple):
    name: str
    value: float
    against_best: Difference | None  # None for the best
    is_noise: bool

    @property
    def remark(self) -> str:
        if not self.against_best:
            return "best"
        return f"{'within noise of' if self.is_noise else 'worse than'} the best ({self.against_best.describe()})"


class Ranking(NamedTuple):
    metric: str
    ranks: list[Rank]
    shared_rows: int  # 0 if the runs were scored on different rows

    @property
    def basis(self) -> str:
        if self.shared_rows:
            return f"The runs are compared by their {self.metric} on the same {self.shared_rows:,} rows."
        return f"The runs were scored on different rows, so their {self.metric} may differ for that reason alone."

    def shown(self, value: float) -> str:
        return f"{value:.{digits_for(*(rank.value for rank in self.ranks))}f}"

    def as_json(self) -> dict[str, Any]:
        runs = [
            {"run": name, "value": value, "interval": gap and gap.interval, "within_noise": is_noise}
            for name, value, gap, is_noise in self.ranks
        ]
        return {"metric": self.metric, "shared_rows": self.shared_rows, "runs": runs}


def rank(results: dict[str, dict[str, Any]]) -> Ranking | None:
    """`results` are by run, as eval.json holds them. Return None unless several have a metric in common."""
    by_run = {name: result["by_row"] for name, result in results.items() if result.get("by_row")}
    metrics = [name for name in next(iter(by_run.values()), ()) if all(name in own for own in by_run.values())]
    if len(by_run) < 2 or not metrics:
        return None

    def shared(metric: str) -> list[str]:
        """A loss is keyed by a row's tokens, so models with different tokenizers share none, and go by a score."""
        keys = set.intersection(*(set(own[metric]) for own in by_run.values()))
        return sorted(keys) if len(keys) >= LEAST_SHARED * min(len(own[metric]) for own in by_run.values()) else []

    metric = next(filter(shared, metrics), metrics[0])
    keys = shared(metric)
    rows = {name: [own[metric][key] for key in keys or own[metric]] for name, own in by_run.items()}

    def badness(name: str) -> tuple[float, float]:
        loss = mean(list(by_run[name][LOSS].values())) if LOSS in metrics else 0.0  # It breaks ties.
        return mean(rows[name]) * (1 if metric == LOSS else -1), loss

    best, *others = sorted(rows, key=badness)
    ranks = [Rank(best, mean(rows[best]), None, True)]
    for name in others:
        gap = (paired_difference if keys else unpaired_difference)(rows[best], rows[name])
        ranks.append(Rank(name, gap.after, gap, gap.verdict(metric) != "worse"))
    return Ranking(metric, ranks, len(keys))
