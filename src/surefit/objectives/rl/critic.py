"""A critic that is a model of its own: a reward model, or a language model under a new head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import PPOConfig
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note
from surefit.distributed.engine import Update, Work
from surefit.models.build import build_model
from surefit.models.companion_configs import critic_config
from surefit.models.fastpath.proofs import probes, prove_fast_path, prove_sharing
from surefit.models.load import weights_digest
from surefit.models.saved_model import tokenizer_of
from surefit.models.score_model import ScoreModel
from surefit.objectives.base import Setting
from surefit.objectives.rl.rollouts import Trajectory


class Critic:
    def __init__(self, setting: Setting, objective: PPOConfig) -> None:
        assert objective.critic and isinstance(objective.critic_lr, float)
        assert isinstance(setting.config.optimizer.lr, float)
        located, site, reporter = setting.others[objective.critic], setting.engine.site, setting.reporter
        config, architecture = critic_config(setting.config, located)
        if tokenizer_of(located.name, located.weights).get_vocab() != setting.vocabulary.tokenizer.get_vocab():
            raise _unfit(objective.critic, f"its tokenizer is not that of {setting.config.model.name}")
        model = build_model(config, architecture, setting.vocabulary, site.hardware, site.loader, reporter)
        assert isinstance(model, ScoreModel)
        if model.head is None or architecture.encoder_decoder != setting.policy.architecture.encoder_decoder:
            raise _unfit(objective.critic, "it does not read an answer token by token, as the policy writes it")
        trained = sum(parameter.numel() for parameter in model.trainable().values())
        reporter.emit(Note(f"critic: {objective.critic}, {trained:,} parameters trained"))
        model.remove_dropout()
        with site.loader.runnable(model):
            prove_fast_path(model, probes(setting.probes), site.world, reporter.emit, site.loader)
            prove_sharing(model, probes(setting.probes), site.world, reporter.emit, site.loader)
        if setting.policy.recomputes and model.base.supports_gradient_checkpointing:
            model.recompute()
        self._setting, self._model = setting, model
        self._frozen = weights_digest(config.model) if config.adapter else None
        self._rate = objective.critic_lr / setting.config.optimizer.lr  # it follows the policy's schedule
        self._learner = setting.engine.attach(model, model.trainable, config.optimizer)

    def estimate(self, rollouts: list[Trajectory]) -> None:
        def values(batch: list[Trajectory]) -> list[Tensor]:
            found = self._model.values([rollout.example for rollout in batch])
            return list(found.split([rollout.length for rollout in batch]))

        for rollout, own in zip(rollouts, self._learner.map(rollouts, self._cut, values), strict=True):
            rollout.values = torch.tensor(own)

    def update(
        self,
        rollouts: list[Trajectory],
        sums: Callable[[ScoreModel, list[Trajectory]], dict[str, Tensor]],
        count: int,
        lr: float,
    ) -> Update:
        return self._learner.update(Work(rollouts, self._cut, sums), count, lr * self._rate)

    def state(self) -> State[Piece]:
        state = self._learner.state()
        state.values["frozen_weights"] = self._frozen
        return state

    def load_state(self, state: State[Stored]) -> None:
        if state.values["frozen_weights"] != self._frozen:
            message = "the weights under the critic's adapter are not those that it was trained on"
            raise Diagnosis("run-changed", message, help="restore them, or set output to a new folder")
        self._learner.load_state(state)

    def _cut(self, rollouts: Sequence[Trajectory]) -> list[list[Trajectory]]:
        return self._setting.budget_for(self._model).cut(rollouts)


def _unfit(name: str, reason: str) -> Diagnosis:
    hint = "name a model of the policy's family, or remove objective.critic to put a value head on the policy"
    return Diagnosis("bad-reward", f"{name} cannot be this policy's critic", saw=reason, help=hint)
