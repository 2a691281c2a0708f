"""What a set of rewarded answers adds to the metrics. Sums are kept, and divided once."""

from collections import defaultdict

from surefit.objectives.base import Metrics
from surefit.objectives.rl.losses import kl_estimate
from surefit.objectives.rl.trajectory import Trajectory


class RolloutMetrics:
    def __init__(self) -> None:
        self.scored = self._unscored = 0
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, rollouts: list[Trajectory]) -> "RolloutMetrics":
        for each in rollouts:
            if each.reward is None:
                self._unscored += 1
                continue
            self.scored += 1
            of_tokens = {"kl": kl_estimate(each.log_probs, each.reference_log_probs), "entropy": each.entropy}
            of_answer = {
                "reward": each.reward,
                "answer_kl": float((each.log_probs - each.reference_log_probs).sum()),
                "answer_length": each.length,
                "finished_share": each.finished,
            } | {f"reward/{name}": value for name, value in each.reward_parts.items()}
            for name, value in of_answer.items():
                self._sums[name] += value
                self._counts[name] += 1
            for name, values in of_tokens.items():
                self._sums[name] += float(values.sum())
                self._counts[name] += each.length
        return self

    def metrics(self) -> Metrics:
        return {name: total / self._counts[name] for name, total in self._sums.items()} | {"unscored": self._unscored}
