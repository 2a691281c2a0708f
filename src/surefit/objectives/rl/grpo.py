"""GRPO (Shao et al., 2024) needs no critic: an answer's advantage is how far it beats the others to the same prompt."""

from functools import partial

import torch
from torch import Tensor

from surefit.config import GRPOConfig
from surefit.kernels.transfer import to_host
from surefit.models.language_model import Scores
from surefit.objectives.base import Metrics
from surefit.objectives.rl.advantages import group_advantages
from surefit.objectives.rl.losses import kl_estimate
from surefit.objectives.rl.policy_gradient import PolicyGradient, set_scores, split_scores
from surefit.objectives.rl.trajectory import Groups, Trajectory, flatten

Scored = list[tuple[Scores, list[Trajectory]]]


class GRPO(PolicyGradient):
    Settings = GRPOConfig
    settings: GRPOConfig
    compares_within_groups = True

    def token_losses(self, batch: list[Trajectory], scores: Scores, old: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of each token of these answers, end to end, and whether it was clipped."""
        settings, lengths = self.settings, [rollout.length for rollout in batch]
        log_ratio = compared = scores.log_probs - old
        if settings.ratio == "answer":  # GSPO (Zheng et al., 2025)
            compared = torch.cat([part.mean().expand(len(part)) for part in log_ratio.split(lengths)])
        each, clipped = self._policy_loss(batch, scores.log_probs, old, compared, settings.clip_high or settings.clip)
        if settings.kl_weight:  # times the ratio, the estimate's gradient is that of the KL itself
            reference = self._cat(rollout.reference_log_probs for rollout in batch)
            each = each + settings.kl_weight * kl_estimate(scores.log_probs, reference) * log_ratio.exp()
        each = each - settings.entropy_weight * scores.entropy
        if settings.average == "answers":
            each = torch.cat([part / len(part) for part in each.split(lengths)])
        return each, clipped

    def _learn(self, groups: Groups, lr: float, number: int) -> Metrics:
        rewards = [torch.tensor([rollout.reward for rollout in group], dtype=torch.float64) for group in groups]
        rollouts, advantages = flatten(groups), torch.cat(group_advantages(rewards, self.settings.normalize))
        for rollout, advantage in zip(rollouts, advantages, strict=True):
            rollout.advantages = advantage.float().expand(rollout.length)
        if self.settings.updates_per_step > 1:
            self._add_log_probs(rollouts)
            return self._updates(rollouts, number, partial(self._update, lr=lr))
        # A step of one update needs no pass beforehand: its own forward pass has the old log-probabilities.
        scored: Scored = []
        metrics, numbers = self._update(rollouts, lr, scored), {rollout: at for at, rollout in enumerate(rollouts)}
        found = to_host([table for scores, batch in scored for table in split_scores(scores, batch)])
        own = list(zip((numbers[each] for _, batch in scored for each in batch), found, strict=True))
        for theirs in self.engine.world.gather("the scores of a step", own):
            for at, scores in theirs:
                set_scores(rollouts[at], scores)
        return metrics

    def _update(self, rollouts: list[Trajectory], lr: float, scored: Scored | None = None) -> Metrics:
        """Given a list as `scored`, the policy is its own old policy, and each micro-batch's scores go in that list."""

        def sums(batch: list[Trajectory]) -> dict[str, Tensor]:
            scores = self._forward(batch, "none" if scored is None else "value")
            if scored is None:
                old = self._cat(rollout.log_probs for rollout in batch)
            else:
                old = scores.log_probs.detach()
                scored.append((Scores(old, scores.entropy.detach()), batch))
            each, clipped = self.token_losses(batch, scores, old)
            return {"loss": each.sum(), "clipped": clipped.sum()}

        tokens, answers = sum(rollout.length for rollout in rollouts), len(rollouts)
        counts = {"tokens": tokens, "answers": answers, "max_new_tokens": answers * self.settings.max_new_tokens}
        count = counts[self.settings.average]
        found, grad_norm = self.learner.update(rollouts, sums, count, lr)
        return {"loss": found["loss"] / count, "grad_norm": grad_norm, "clip_share": found["clipped"] / tokens}
