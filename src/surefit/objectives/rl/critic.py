"""PPO's critic may be a model of its own: a reward model, or a language model under a new head."""

from collections.abc import Callable

import torch
from torch import Tensor

from surefit.checkpoint.state import State, StoredTensor, TensorShard
from surefit.config import PPOConfig
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note
from surefit.distributed.engine import Engine
from surefit.distributed.engines.base import Update
from surefit.models.build import build_model
from surefit.models.companion_configs import critic_config
from surefit.models.fastpath.proofs import probes, prove_fast_path, prove_sharing
from surefit.models.load import weights_digest
from surefit.models.model import Model
from surefit.models.saved_model import tokenizer_of
from surefit.models.score_model import ScoreModel
from surefit.objectives.rl.trajectory import Trajectory
from surefit.resolved_config import ResolvedConfig


class Critic:
    def __init__(self, config: ResolvedConfig, settings: PPOConfig, policy: Model, engine: Engine) -> None:
        assert settings.critic
        source, vocabulary, emit = config.companions[settings.critic], config.corpus.vocabulary, engine.reporter.emit
        own, architecture = critic_config(config, source)
        if tokenizer_of(source.name, source.weights).get_vocab() != vocabulary.tokenizer.get_vocab():
            raise _unfit(settings.critic, f"its tokenizer is not that of {config.model.name}")
        model = build_model(own, architecture, vocabulary, engine.hardware, engine.loader, engine.reporter)
        assert isinstance(model, ScoreModel)
        if model.head is None or type(model.inputs) is not type(policy.inputs):
            raise _unfit(settings.critic, "it does not read an answer token by token, as the policy writes it")
        trained = sum(parameter.numel() for parameter in model.trainable().values())
        emit(Note(f"critic: {settings.critic}, {trained:,} parameters trained"))
        model.remove_dropout()
        with engine.loader.gathering_blocks(model):
            prove_fast_path(model, probes(config.probes), engine.world, emit, engine.loader)
            prove_sharing(model, probes(config.probes), engine.world, emit, engine.loader)
        if policy.recomputes and model.base.supports_gradient_checkpointing:
            model.recompute()
        self._model = model
        self._frozen_digest = weights_digest(own.model) if own.adapter else None
        self._lr_ratio = float(settings.critic_lr) / config.rate  # it follows the policy's schedule
        self._learner = engine.attach(model, own.optimizer)

    def add_values(self, rollouts: list[Trajectory]) -> None:
        found = self._learner.map(rollouts, lambda batch: list(self._values(batch).split([x.length for x in batch])))
        for rollout, own in zip(rollouts, found, strict=True):
            rollout.values = torch.tensor(own)

    def update(
        self, rollouts: list[Trajectory], loss: Callable[[Tensor, list[Trajectory]], Tensor], count: int, lr: float
    ) -> Update:
        """`loss` gets the values of a micro-batch, and that micro-batch."""
        lr *= self._lr_ratio
        return self._learner.update(rollouts, lambda batch: {"loss": loss(self._values(batch), batch)}, count, lr)

    def state(self) -> State[TensorShard]:
        state = self._learner.state()
        state.values["frozen_weights"] = self._frozen_digest
        return state

    def load_state(self, state: State[StoredTensor]) -> None:
        if state.values["frozen_weights"] != self._frozen_digest:
            message = "the weights under the critic's adapter are not those that it was trained on"
            raise Diagnosis("run-changed", message, help="restore them, or set output to a new folder")
        self._learner.load_state(state)

    def _values(self, batch: list[Trajectory]) -> Tensor:
        return self._model.values([rollout.example for rollout in batch])


def _unfit(name: str, reason: str) -> Diagnosis:
    hint = "name a model of the policy's family, or remove objective.critic to put a value head on the policy"
    return Diagnosis("bad-reward", f"{name} cannot be this policy's critic", saw=reason, help=hint)
