"""Trains a reward model: from pairs by the Bradley-Terry loss, and from scored rows by squared error."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from surefit.config import RewardModelingConfig
from surefit.data.examples import Example, Pair, Scored
from surefit.kernels.transfer import to_device
from surefit.objectives.base import Metrics, Objective, RowScore

TIE = 1e-3  # rounding may explain a lead this small
ROWS_COMPARED_AT_ONCE = 256


def bradley_terry_loss(chosen: Tensor, rejected: Tensor, center_weight: float = 0.0) -> Tensor:
    """The second term holds the scores around 0 (Eisenstein et al., 2023)."""
    return -logsigmoid(chosen - rejected) + center_weight * (chosen + rejected).square()


def squared_error(scores: Tensor, targets: Tensor) -> Tensor:
    return (scores - targets).square()


def wins(lead: Tensor) -> Tensor:
    """Return 1 where the preferred answer leads, 0 where it trails, and a half for a tie."""
    return torch.where(lead.abs() <= TIE, 0.5, (lead > 0).float())


class RewardModeling(Objective):
    Settings = RewardModelingConfig
    settings: RewardModelingConfig

    def loss(self, batch: list[Example]) -> dict[str, Tensor]:
        return self._sums(self.scores(batch), batch)

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        self.signal.record(examples, scores_are_binary=False)
        update = self.learner.update(examples, self.loss, len(examples), lr)
        pairs = sum(isinstance(example, Pair) for example in examples)
        ranking = {name: update.sums[name] / pairs for name in ("accuracy", "margin")} if pairs else {}
        return self._metrics(examples, update, len(examples)) | ranking

    def probe_loss(self, examples: Sequence[Example]) -> float:
        return self.learner.measure(examples, self.loss)["loss"] / len(examples)

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        """Scored rows count towards the accuracy by the share of their pairs that are put in the right order."""
        total = right = 0.0
        pairs, scored = 0, list[tuple[float, float]]()
        for examples in batches:
            scores = self.learner.map(examples, self._scores_by_example)
            sums = self._sums(torch.tensor([score for each in scores for score in each]), examples)
            total, right = total + float(sums["loss"]), right + float(sums["accuracy"])
            pairs += sum(isinstance(example, Pair) for example in examples)
            scored += [
                (own[0], row.score) for own, row in zip(scores, examples, strict=True) if isinstance(row, Scored)
            ]
        ordered = _share_in_order(*torch.tensor(scored).T) if scored else None
        judged = pairs + (0 if ordered is None else len(scored))
        accuracy = {"eval_accuracy": (right + (ordered or 0) * len(scored)) / judged} if judged else {}
        return {"eval_loss": total / (pairs + len(scored))} | accuracy

    @property
    def row_metric(self) -> str:
        are_pairs = all(dataset.schema.format == "preference" for dataset, _ in self.config.corpus.held_out_sources)
        return "ranking accuracy" if are_pairs else "loss"

    def score_rows(self, examples: Sequence[Example]) -> list[RowScore]:
        scores = self.learner.map(examples, self._scores_by_example)
        sums = (self._sums(torch.tensor(own), [example]) for own, example in zip(scores, examples, strict=True))
        return [RowScore(float(each["loss"] if self.row_metric == "loss" else 100 * each["accuracy"])) for each in sums]

    def _scores_by_example(self, batch: list[Example]) -> list[Tensor]:
        return list(self.scores(batch).split([len(example.sequences) for example in batch]))

    def _sums(self, scores: Tensor, examples: Sequence[Example]) -> dict[str, Tensor]:
        """`scores` has one for each sequence."""
        paired = [isinstance(example, Pair) for example in examples for _ in example.sequences]
        pairs_first = torch.tensor(sorted(range(len(paired)), key=lambda at: not paired[at]))
        scores = scores.index_select(0, to_device(pairs_first, scores.device))
        (chosen, rejected), single = scores[: sum(paired)].view(-1, 2).T, scores[sum(paired) :]
        wanted = [example.score for example in examples if isinstance(example, Scored)]
        targets = to_device(torch.tensor(wanted, dtype=scores.dtype), scores.device)
        loss = bradley_terry_loss(chosen, rejected, self.settings.center_weight).sum()
        lead = (chosen - rejected).detach()
        return {"loss": loss + squared_error(single, targets).sum(), "accuracy": wins(lead).sum(), "margin": lead.sum()}


def _share_in_order(scores: Tensor, targets: Tensor) -> float | None:
    """Return the share of pairs of rows with different targets that the scores put in the same order."""
    right = count = 0.0
    for own, wanted in zip(scores.split(ROWS_COMPARED_AT_ONCE), targets.split(ROWS_COMPARED_AT_ONCE), strict=True):
        above = wanted[:, None] > targets
        right, count = right + float(wins(own[:, None] - scores)[above].sum()), count + int(above.sum())
    return right / count if count else None
