"""GRPO (Shao et al., 2024): an answer is as good as it is better than the others to the same prompt."""

from functools import partial

import torch
from torch import Tensor

from surefit.config import GRPOConfig
from surefit.distributed.engine import Work
from surefit.kernels.transfer import to_host
from surefit.models.language_model import LanguageModel, Scores
from surefit.objectives import losses
from surefit.objectives.base import Metrics, Setting
from surefit.objectives.rl.advantages import group_advantages
from surefit.objectives.rl.policy_gradient import Groups, PolicyGradient, listed, note_scores
from surefit.objectives.rl.rollouts import Trajectory


def grpo_losses(
    config: GRPOConfig, scores: Scores, old: Tensor, reference: Tensor, advantages: Tensor, lengths: list[int]
) -> tuple[Tensor, Tensor]:
    """For each token of answers that lie end to end; and whether it was clipped."""
    log_ratio = compared = scores.log_probs - old
    if config.ratio == "answer":  # GSPO (Zheng et al., 2025)
        compared = torch.cat([part.mean().expand(len(part)) for part in log_ratio.split(lengths)])
    each, clipped = losses.clipped_policy(compared, advantages, config.clip, config.clip_high or config.clip)
    if config.kl_weight:  # times the ratio, its gradient is that of the KL itself
        each = each + config.kl_weight * losses.kl_estimate(scores.log_probs, reference) * log_ratio.exp()
    each = each - config.entropy_weight * scores.entropy
    if config.average == "answers":
        each = torch.cat([part / len(part) for part in each.split(lengths)])
    return each, clipped


class GRPO(PolicyGradient):
    compares_within_groups = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(
            setting, lambda policy: setting.engine.attach(policy, policy.trainable, setting.config.optimizer)
        )
        assert isinstance(setting.config.objective, GRPOConfig)
        self._config = setting.config.objective

    def _learn(self, groups: Groups, lr: float, number: int) -> Metrics:
        rewards = [torch.tensor([rollout.reward for rollout in group], dtype=torch.float64) for group in groups]
        rollouts = [rollout for group in groups for rollout in group]
        for rollout, advantage in zip(
            rollouts, torch.cat(group_advantages(rewards, self._config.normalize)), strict=True
        ):
            rollout.advantages = advantage.float().expand(rollout.length)
        if self._config.updates_per_step > 1:
            self._score(rollouts)
            return self._updates(rollouts, number, partial(self._update, lr=lr, seen=None))
        # A step of one update needs no pass beforehand: its own forward pass has the old log-probabilities.
        seen: list[tuple[Scores, list[Trajectory]]] = []
        metrics, numbers = self._update(rollouts, lr, seen), {rollout: at for at, rollout in enumerate(rollouts)}
        found = to_host([table for scores, batch in seen for table in listed(scores, batch)])
        own = list(zip((numbers[each] for _, batch in seen for each in batch), found, strict=True))
        for theirs in self._setting.engine.site.world.gather("the scores of a step", own):
            for at, scores in theirs:
                note_scores(rollouts[at], scores)
        return metrics

    def _update(
        self, rollouts: list[Trajectory], lr: float, seen: list[tuple[Scores, list[Trajectory]]] | None
    ) -> Metrics:
        def sums(_: LanguageModel, batch: list[Trajectory]) -> dict[str, Tensor]:
            scores = self._scores(batch, "none" if seen is None else "value")
            if seen is None:
                old = self._joined(rollout.log_probs for rollout in batch)
            else:
                old = scores.log_probs.detach()
                seen.append((Scores(old, scores.entropy.detach()), batch))
            reference, advantages = self._joined(r.reference for r in batch), self._joined(r.advantages for r in batch)
            each, clipped = grpo_losses(self._config, scores, old, reference, advantages, [r.length for r in batch])
            return {"loss": each.sum(), "clipped": clipped.sum()}

        tokens, answers = sum(rollout.length for rollout in rollouts), len(rollouts)
        counts = {"tokens": tokens, "answers": answers, "max_new_tokens": answers * self._config.max_new_tokens}
        update = self._learner.update(Work(rollouts, self._budget.cut, sums), counts[self._config.average], lr)
        loss = update.sums["loss"] / counts[self._config.average]
        return {"loss": loss, "grad_norm": update.grad_norm, "clip_share": update.sums["clipped"] / tokens}
