"""A rollout source samples trajectories from the current policy."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch

from surefit.core.liveness import liveness
from surefit.data.examples import Prompt
from surefit.distributed.engine import Engine
from surefit.distributed.engines.base import Learner
from surefit.kernels.distribution import Distribution
from surefit.models.generation import Completion, Request, cut_requests, generate
from surefit.models.language_model import LanguageModel
from surefit.models.prompts import continuation
from surefit.objectives.rl.fast_sampler import FastSampler
from surefit.objectives.rl.trajectory import Groups, Trajectory
from surefit.resolved_config import ResolvedConfig


class RolloutSource(Protocol):
    """It is made before the engine wraps the policy. Every rank asks for all of a step's rollouts, and gets all."""

    def start(self, learner: Learner) -> None:
        """Get ready, now that the policy is attached."""

    def rollouts(self, requests: Sequence[Request], distribution: Distribution) -> Groups:
        """Sample from the policy's current weights, using only `distribution`: no top-k, top-p or penalty."""


class LocalRollouts:
    """The ranks that train the policy also sample from it, each for its own share of the prompts."""

    def __init__(self, config: ResolvedConfig, policy: LanguageModel, engine: Engine) -> None:
        self._config = config
        self._policy = policy
        self._engine = engine
        self.fast = FastSampler(config, policy, engine)

    def start(self, learner: Learner) -> None:
        self._learner = learner
        self.fast.prove(learner)

    def rollouts(self, requests: Sequence[Request], distribution: Distribution) -> Groups:
        sampled = zip(requests, self.sample(requests, distribution), strict=True)
        return [[self._trajectory(request, each, distribution) for each in own] for request, own in sampled]

    def sample(self, requests: Sequence[Request], distribution: Distribution) -> list[list[Completion]]:
        liveness.enter("generation")
        found = self.fast.sample(self._learner, requests, self._cut, distribution)
        if found is None:
            plain = partial(generate, self._policy, distribution=distribution, all_done=self._engine.all_done)
            found = self._learner.map(requests, plain, self._cut)
        return [[Completion(*answer) for answer in own] for own in found]

    def _trajectory(self, request: Request, answer: Completion, distribution: Distribution) -> Trajectory:
        prompt, tokens, finished = request.prompt, answer.tokens, answer.tokens[-1] in distribution.stops
        assert isinstance(prompt, Prompt)
        text = continuation(self._config.corpus.vocabulary.tokenizer, prompt, tokens[:-1] if finished else tokens)
        example = prompt.with_answer(np.array(tokens, np.int32))
        return Trajectory(prompt, example, text, finished, torch.tensor(answer.log_probs))

    def _cut(self, requests: Sequence[Request]) -> list[list[Request]]:
        return cut_requests(self._policy, requests, self._engine.micro_batch_tokens * self._config.memory.cache_ratio)
