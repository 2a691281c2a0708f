"""Trains a reward model: from pairs by the Bradley-Terry loss, and from scores by squared error."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import RewardModelingConfig
from surefit.data.examples import Example, Pair, Scored
from surefit.data.microbatches import sequences_of
from surefit.distributed.engine import Work
from surefit.kernels.transfer import to_device
from surefit.models.score_model import ScoreModel
from surefit.objectives import losses
from surefit.objectives.base import Metrics, Objective, Setting

ROWS_COMPARED_AT_ONCE = 256


class RewardModeling(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        assert isinstance(setting.config.objective, RewardModelingConfig)
        self._center_weight = setting.config.objective.center_weight
        self._learner = setting.engine.attach(setting.policy, setting.policy.trainable, setting.config.optimizer)

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        self.signal.note(examples, scores_are_verdicts=False)
        update = self._learner.update(self._work(examples), len(examples), lr)
        pairs = sum(isinstance(example, Pair) for example in examples)
        ranking = {name: update.sums[name] / pairs for name in ("accuracy", "margin")} if pairs else {}
        return self._counted(examples, update, len(examples)) | ranking

    def probe(self, examples: Sequence[Example]) -> float:
        return self._learner.measure(self._work(examples))["loss"] / len(examples)

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        """Scored rows count towards the accuracy by the share of their pairs that are put in the right order."""
        total = right = 0.0
        pairs, scored = 0, list[tuple[float, float]]()
        for examples in batches:
            scores = self._learner.map(examples, self._budget.cut, self._scores)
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

    def state(self) -> State[Piece]:
        return super().state().add("policy", self._learner.state())

    def load_state(self, state: State[Stored]) -> None:
        super().load_state(state)
        self._learner.load_state(state.part("policy"))

    def _work(self, examples: Sequence[Example]) -> Work[Example]:
        def sums(model: ScoreModel, batch: list[Example]) -> dict[str, Tensor]:
            return self._sums(model(sequences_of(batch))[:, 0], batch)

        return Work(examples, self._budget.cut, sums)

    def _scores(self, batch: list[Example]) -> list[Tensor]:
        scores = self._setting.policy(sequences_of(batch))[:, 0]
        return list(scores.split([len(example.sequences) for example in batch]))

    def _sums(self, scores: Tensor, examples: Sequence[Example]) -> dict[str, Tensor]:
        """`scores` has one for each sequence."""
        paired = [isinstance(example, Pair) for example in examples for _ in example.sequences]
        pairs_first = torch.tensor(sorted(range(len(paired)), key=lambda at: not paired[at]))
        scores = scores.index_select(0, to_device(pairs_first, scores.device))
        (chosen, rejected), single = scores[: sum(paired)].view(-1, 2).T, scores[sum(paired) :]
        wanted = [example.score for example in examples if isinstance(example, Scored)]
        targets = to_device(torch.tensor(wanted, dtype=scores.dtype), scores.device)
        loss = losses.bradley_terry(chosen, rejected, self._center_weight).sum()
        lead = (chosen - rejected).detach()
        loss = loss + losses.squared_error(single, targets).sum()
        return {"loss": loss, "accuracy": losses.wins(lead).sum(), "margin": lead.sum()}


def _share_in_order(scores: Tensor, targets: Tensor) -> float | None:
    """Of the pairs of rows whose targets differ."""
    right = count = 0.0
    for own, wanted in zip(scores.split(ROWS_COMPARED_AT_ONCE), targets.split(ROWS_COMPARED_AT_ONCE), strict=True):
        above = wanted[:, None] > targets
        right, count = right + float(losses.wins(own[:, None] - scores)[above].sum()), count + int(above.sum())
    return right / count if count else None
