"""PPO (Schulman et al., 2017), with the KL penalty in each token's reward (Ziegler et al., 2019)."""

import math
from functools import partial
from statistics import fmean
from typing import TypeVar

from torch import Tensor, nn

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import PPOConfig
from surefit.distributed.engine import Learner, Work
from surefit.models.language_model import LanguageModel
from surefit.models.score_model import ScoreModel
from surefit.objectives import losses
from surefit.objectives.base import Metrics, Setting
from surefit.objectives.rl.advantages import gae, whiten
from surefit.objectives.rl.critic import Critic
from surefit.objectives.rl.policy_gradient import Groups, PolicyGradient
from surefit.objectives.rl.rollouts import Trajectory

Kind = TypeVar("Kind")
# A value head is trained with the policy, but saved apart from the weights that are exported.
HEAD_IN_POLICY, HEAD_APART = "policy/weights/value_head.", "critic/weights/value_head."


def adapted_weight(weight: float, kl: float, target: float, answers: int, horizon: int) -> float:
    """Ziegler et al.'s controller. `kl` is that of a whole answer."""
    return weight * (1 + min(0.2, max(-0.2, kl / target - 1)) * min(1, answers / horizon))


class PPO(PolicyGradient):
    compares_within_groups = False

    def __init__(self, setting: Setting) -> None:
        assert isinstance(setting.config.objective, PPOConfig)
        self._config = setting.config.objective
        super().__init__(setting, self._attach)
        self._critic = Critic(setting, self._config) if self._config.critic else None
        self._kl_weight = self._config.kl_weight

    def _attach(self, policy: LanguageModel) -> Learner:
        def with_head() -> dict[str, nn.Parameter]:
            return policy.trainable() | dict(policy.value_head.named_parameters("value_head"))

        if not self._config.critic:
            policy.add_value_head()
        parameters = policy.trainable if self._config.critic else with_head
        return self._setting.engine.attach(policy, parameters, self._setting.config.optimizer)

    def _learn(self, groups: Groups, lr: float, number: int) -> Metrics:
        config, rollouts, kl_weight = self._config, [rollout for group in groups for rollout in group], self._kl_weight
        self._score(rollouts)
        if self._critic:
            self._critic.estimate(rollouts)
        advantages = []
        for rollout in rollouts:
            rewards = -kl_weight * (rollout.log_probs - rollout.reference)
            rewards[-1] += rollout.reward or 0.0
            advantages.append(gae(rewards, rollout.values, config.gamma, config.gae_lambda))
            rollout.returns = advantages[-1] + rollout.values
        for rollout, own in zip(rollouts, whiten(advantages), strict=True):
            rollout.advantages = own
        metrics = self._updates(rollouts, number, partial(self._update, lr=lr))
        if config.kl_target:
            kl = fmean(float((rollout.log_probs - rollout.reference).sum()) for rollout in rollouts)
            self._kl_weight = adapted_weight(kl_weight, kl, config.kl_target, len(rollouts), config.kl_horizon)
        return metrics | {"kl_weight": kl_weight}

    def _update(self, rollouts: list[Trajectory], lr: float) -> Metrics:
        tokens = sum(rollout.length for rollout in rollouts)
        update = self._learner.update(Work(rollouts, self._budget.cut, self._policy_sums), tokens, lr)
        metrics = {name: total / tokens for name, total in update.sums.items()} | {"grad_norm": update.grad_norm}
        if self._critic and math.isfinite(update.grad_norm):
            update = self._critic.update(rollouts, self._critic_sums, tokens, lr)
            metrics |= {"value_loss": update.sums["loss"] / tokens, "critic_grad_norm": update.grad_norm}
        return metrics

    def _policy_sums(self, _: LanguageModel, batch: list[Trajectory]) -> dict[str, Tensor]:
        config, scores = self._config, self._scores(batch)
        log_ratio = scores.log_probs - self._joined(rollout.log_probs for rollout in batch)
        advantages = self._joined(rollout.advantages for rollout in batch)
        each, clipped = losses.clipped_policy(log_ratio, advantages, config.clip, config.clip)
        sums = {"loss": (each - config.entropy_weight * scores.entropy).sum(), "clip_share": clipped.sum()}
        if scores.values is not None:
            sums["value_loss"] = self._value_loss(scores.values, batch)
            sums["loss"] = sums["loss"] + config.value_weight * sums["value_loss"]
        return sums

    def _critic_sums(self, critic: ScoreModel, batch: list[Trajectory]) -> dict[str, Tensor]:
        return {"loss": self._value_loss(critic.values([rollout.example for rollout in batch]), batch)}

    def _value_loss(self, values: Tensor, batch: list[Trajectory]) -> Tensor:
        old, returns = self._joined(each.values for each in batch), self._joined(each.returns for each in batch)
        return losses.clipped_value(values, old, returns, self._config.value_clip).sum()

    def state(self) -> State[Piece]:
        state = _renamed(super().state(), HEAD_IN_POLICY, HEAD_APART)
        state.values["kl_weight"] = self._kl_weight
        return state.add("critic", self._critic.state()) if self._critic else state

    def load_state(self, state: State[Stored]) -> None:
        super().load_state(_renamed(state, HEAD_APART, HEAD_IN_POLICY))
        self._kl_weight = state.values["kl_weight"]
        if self._critic:
            self._critic.load_state(state.part("critic"))


def _renamed(state: State[Kind], old: str, new: str) -> State[Kind]:
    return State({name.replace(old, new): tensor for name, tensor in state.tensors.items()}, state.values)
