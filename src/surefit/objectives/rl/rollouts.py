"""Sampled answers, and where they come from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from torch import Tensor

from surefit.core.liveness import liveness
from surefit.data.examples import Example, Prompt
from surefit.data.microbatches import Budget
from surefit.data.places import Place
from surefit.distributed.engine import Learner, Site
from surefit.kernels.distribution import Distribution
from surefit.models.generation import Answer, Request, decode
from surefit.models.language_model import LanguageModel
from surefit.objectives.rl.fast_sampler import FastSampler


@dataclass(eq=False)
class Trajectory:
    """An answer, and all that a step comes to know of it. Each tensor is on the host, with a value for each token."""

    prompt: Prompt
    example: Example  # the prompt with its answer
    text: str
    finished: bool  # by a stop token
    sampled: Tensor  # log-probabilities, as the sampler had them
    reward: float | None = None
    parts: dict[str, float] = field(default_factory=dict)  # what each of the rewards gave
    log_probs: Tensor = field(init=False)  # as scoring has them, before the step's first update
    entropy: Tensor = field(init=False)
    reference: Tensor = field(init=False)
    advantages: Tensor = field(init=False)
    values: Tensor = field(init=False)
    returns: Tensor = field(init=False)

    @property
    def length(self) -> int:
        return len(self.sampled)

    @property
    def tokens(self) -> int:
        return self.example.tokens

    @property
    def sequences(self) -> tuple[Example, ...]:
        return (self.example,)

    @property
    def place(self) -> Place:
        return self.prompt.place


class Sampler(Protocol):
    """Every rank asks for all of a step's answers, and gets them all."""

    def sample(self, requests: Sequence[Request], distribution: Distribution) -> list[list[Answer]]:
        """From the policy's weights as they are now, and from that distribution alone."""


@dataclass(frozen=True)
class RankSampler:
    """The ranks that train the policy sample from it too, each for its own prompts."""

    policy: LanguageModel
    learner: Learner
    site: Site
    budget: Budget
    tuned: FastSampler

    def sample(self, requests: Sequence[Request], distribution: Distribution) -> list[list[Answer]]:
        liveness.enter("generation")
        found = self.tuned.sample(self.learner, requests, self._cut, distribution)
        if found is None:
            run = partial(decode, self.policy, distribution=distribution, all_done=self._all_done)
            found = self.learner.map(requests, self._cut, run)
        return [[Answer(*answer) for answer in own] for own in found]

    def _all_done(self, done: bool) -> bool:
        """Where the weights are sharded, every token is a collective."""
        return all(self.site.world.gather("the next token", done)) if self.site.parallel.splits_weights else done

    def _cut(self, requests: Sequence[Request]) -> list[list[Request]]:
        """As many rows as the cache has room for, each as long as the longest."""
        batches: list[list[Request]] = []
        room = 0
        for request in sorted(requests, key=lambda request: -request.prompt.tokens):
            if len(request.seeds) > room:
                width = request.prompt.tokens + self.budget.virtual_tokens + request.max_new_tokens
                room = int(self.budget.tokens * self.budget.cached / width)
                batches.append([])
            batches[-1].append(request)
            room -= len(request.seeds)
        return batches
