"""What PPO and GRPO share: sample, reward, score under the policy and the reference, and update a few times."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import RLConfig
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Event, Rewarded
from surefit.core.liveness import liveness
from surefit.data.examples import Example, Prompt
from surefit.data.steps import random_keys
from surefit.distributed.engine import Learner, Work
from surefit.kernels.distribution import Distribution
from surefit.kernels.transfer import to_device
from surefit.models.generation import Request
from surefit.models.language_model import Entropy, LanguageModel, Scores
from surefit.models.prompts import continuation, note_ignored_settings
from surefit.models.saved_model import with_inherited
from surefit.objectives.base import Metrics, Objective, Setting
from surefit.objectives.reference import Reference
from surefit.objectives.rl.fast_sampler import FastSampler
from surefit.objectives.rl.guards import RLGuards, is_flat, sampling_faults
from surefit.objectives.rl.metrics import RolloutMetrics
from surefit.objectives.rl.rewards import Rewards
from surefit.objectives.rl.rollouts import RankSampler, Sampler, Trajectory

Groups = list[list[Trajectory]]  # the answers to each prompt
BRIEF_TOKENS = 4  # of an answer that is sampled only for a check


class PolicyGradient(Objective):
    loss_falls = False
    compares_within_groups: bool

    def __init__(self, setting: Setting, attach: Callable[[LanguageModel], Learner]) -> None:
        super().__init__(setting)
        policy, config = setting.policy, setting.config.objective
        assert isinstance(policy, LanguageModel) and isinstance(config, RLConfig)
        self._policy, self._shared = policy, config
        stops = tuple(with_inherited(setting.stop_tokens, policy.network, setting.vocabulary.tokenizer))
        self._distribution = Distribution(config.temperature, stops, config.min_new_tokens)
        note_ignored_settings(policy.network, setting.reporter.emit)
        self._rewards = Rewards(setting, self.compares_within_groups)
        tuned = FastSampler(setting, policy)
        self._learner = attach(policy)
        tuned.prove(self._learner)
        self._reference = Reference(setting, policy, self._learner)
        self.sampler: Sampler = RankSampler(policy, self._learner, setting.engine.site, setting.budget, tuned)
        self._guards = RLGuards(config, setting.reporter, self.compares_within_groups)
        self._latest: tuple[int, Groups] = 0, []

    @abstractmethod
    def _learn(self, groups: Groups, lr: float, number: int) -> Metrics:
        """From answers with rewards and the reference's log-probabilities. Leaves `log_probs` and `entropy` in each."""

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        sampled = self._sample(examples, self._seeds(number, len(examples)))
        groups = self._rewards.scored(sampled)
        self._rewards.note_step(number, sampled)
        if not groups:
            self._latest = number, []
            idle = {"loss": 0.0, "grad_norm": 0.0, "tokens": 0, "supervised_tokens": 0, "flat_share": 1.0}
            return idle | {"reward": math.nan, "kl": math.nan, "unscored": len(_all(sampled))}
        metrics = self._trained_on(groups, lr, number)
        self._latest = number, self._comparable(groups)
        flat = {"flat_share": fmean(map(is_flat, self._latest[1]))}
        return metrics | RolloutMetrics().add(_all(sampled)).metrics() | flat

    def rehearse(self, examples: Sequence[Example], heaviest: bool) -> Metrics:
        """The rewards are called, and then replaced by ones that are sure to give a gradient."""
        length = self._shared.max_new_tokens if heaviest else min(BRIEF_TOKENS, self._shared.max_new_tokens)
        groups = self._sample(examples, self._seeds(0, len(examples)), length, forced=True)
        self._rewards.scored(groups)
        for number, rollout in enumerate(_all(groups)):
            rollout.reward = 1.0 - number % 2
        usual, self._distribution = self._distribution, replace(self._distribution, min_tokens=length)
        try:
            return self._trained_on(groups, 0.0, 0)
        finally:
            self._distribution = usual

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        """One answer to each prompt, from the same noise every time."""
        total = RolloutMetrics()
        for examples in batches:
            sampled = self._sample(examples, [[(self._setting.config.train.seed, each.key)] for each in examples])
            rollouts = _all(self._rewards.scored(sampled))
            self._score_by_reference(rollouts)
            self._score(rollouts)
            total.add(_all(sampled))
            liveness.enter("evaluation")
        if not total.scored:
            raise self._rewards.none_scored(sampled)
        means = total.metrics()
        return {"eval_loss": -means["reward"]} | {f"eval_{name}": value for name, value in means.items()}

    def probe(self, examples: Sequence[Example]) -> float:
        """The loss of saying the end of each prompt again, since sampled answers would change with the weights."""
        length = min(BRIEF_TOKENS, self._shared.max_new_tokens)
        echoes = [example.answered(example.input_ids[-length:]) for example in examples]
        work = Work(echoes, self._budget.cut, lambda model, batch: {"loss": model(batch).total})
        return self._learner.measure(work)["loss"] / sum(len(echo.answer) for echo in echoes)

    def check_start(self, examples: Sequence[Example], probed: float) -> str:
        seeds = [own[:1] for own in self._seeds(0, len(examples))]
        rollouts = _all(self._sample(examples, seeds, min(BRIEF_TOKENS, self._shared.max_new_tokens)))
        self._score(rollouts)
        self._setting.reporter.fail(*sampling_faults(rollouts, self._policy, self._shared.temperature))
        sequences = [rollout.example for rollout in rollouts]
        self._reference.require_same_start(sequences, "the first ratio would not be 1, nor the first KL 0")
        return "the first ratio is 1, the first KL is 0, and sampling gives the log-probabilities that scoring does"

    def had_nothing_to_learn(self, metrics: Metrics) -> bool:
        return metrics["flat_share"] == 1

    def news(self) -> list[Event]:
        number, groups = self._latest
        ranked = sorted(_all(groups), key=lambda rollout: rollout.reward or 0.0)
        shown = dict.fromkeys(ranked[-1:] + ranked[:1])
        return [Rewarded(number, each.prompt.prompt, each.text, each.reward or 0.0, each.parts) for each in shown]

    def faults(self, step: int, is_last: bool) -> list[Diagnosis]:
        self._rewards.judge_silence(step, is_last)
        found = self._guards.at_end(step) if is_last else self._guards.after(step, self._latest[1])
        return found + self._reference.faults(step, is_last)

    def state(self) -> State[Piece]:
        state = super().state().add("policy", self._learner.state()).add("reference", self._reference.state())
        return state.add("rewards", self._rewards.state()).add("symptoms", self._guards.state())

    def load_state(self, state: State[Stored]) -> None:
        super().load_state(state)
        self._rewards.load_state(state.part("rewards"))
        self._reference.load_state(state.part("reference"))
        self._guards.load_state(state.part("symptoms"))
        self._learner.load_state(state.part("policy"))

    def _seeds(self, step: int, prompts: int) -> list[list[tuple[int, ...]]]:
        seed, answers = self._setting.config.train.seed, self._shared.sampled[0]
        return [[(seed, step, prompt, answer, 1) for answer in range(answers)] for prompt in range(prompts)]

    def _sample(
        self, prompts: Sequence[Example], seeds: list[list[tuple[int, ...]]], length: int = 0, forced: bool = False
    ) -> Groups:
        length, tokenizer = length or self._shared.max_new_tokens, self._setting.vocabulary.tokenizer
        distribution = replace(self._distribution, min_tokens=length) if forced else self._distribution
        requests = [Request(prompt, own, length) for prompt, own in zip(prompts, seeds, strict=True)]
        groups: Groups = []
        for prompt, answers in zip(prompts, self.sampler.sample(requests, distribution), strict=True):
            assert isinstance(prompt, Prompt)
            groups.append([])
            for tokens, log_probs in answers:
                finished = tokens[-1] in distribution.stops
                text = continuation(tokenizer, prompt, tokens[:-1] if finished else tokens)
                example = prompt.answered(np.array(tokens, np.int32))
                groups[-1].append(Trajectory(prompt, example, text, finished, torch.tensor(log_probs)))
        return groups

    def _trained_on(self, groups: Groups, lr: float, number: int) -> Metrics:
        rollouts = _all(groups)
        self._score_by_reference(rollouts)
        metrics = self._learn(groups, lr, number)
        self._setting.reporter.fail(*sampling_faults(rollouts, self._policy, self._shared.temperature))
        counts = {
            "tokens": sum(each.tokens for each in rollouts),
            "supervised_tokens": sum(each.length for each in rollouts),
        }
        return metrics | counts

    def _comparable(self, groups: Groups) -> Groups:
        """The sets of answers within which rewards must differ for anything to be learned."""
        return groups if self.compares_within_groups else [_all(groups)]

    def _score_by_reference(self, rollouts: list[Trajectory]) -> None:
        liveness.enter("scoring")
        found = self._reference.log_probs([rollout.example for rollout in rollouts], self._distribution)
        for rollout, log_probs in zip(rollouts, found, strict=True):
            rollout.reference = log_probs

    def _score(self, rollouts: list[Trajectory]) -> None:
        """Under the policy as it is now."""
        found = self._learner.map(rollouts, self._budget.cut, lambda batch: listed(self._scores(batch, "value"), batch))
        for rollout, scores in zip(rollouts, found, strict=True):
            note_scores(rollout, scores)

    def _scores(self, batch: list[Trajectory], entropy: Entropy = "none") -> Scores:
        entropy = "gradient" if self._shared.entropy_weight and torch.is_grad_enabled() else entropy
        return self._policy.score([rollout.example for rollout in batch], self._distribution, entropy)

    def _joined(self, parts: Iterable[Tensor]) -> Tensor:
        return to_device(torch.cat(list(parts)), self._policy.hardware.device)

    def _updates(
        self, rollouts: list[Trajectory], number: int, update: Callable[[list[Trajectory]], Metrics]
    ) -> Metrics:
        """The mean metrics of all the step's updates, which end at one that is not finite."""
        found = []
        for minibatch in self._minibatches(rollouts, number):
            found.append(update(minibatch))
            if not all(map(math.isfinite, found[-1].values())):
                return found[-1]
        return {name: fmean(each[name] for each in found) for name in found[0]}

    def _minibatches(self, rollouts: list[Trajectory], number: int) -> Iterator[list[Trajectory]]:
        for lap in range(self._shared.passes):
            order = np.argsort(random_keys(len(rollouts), self._setting.config.train.seed, 0, 0, 0, number, lap))
            for part in np.array_split(order, min(self._shared.minibatches, len(rollouts))):
                yield [rollouts[at] for at in sorted(part)]


def listed(scores: Scores, batch: list[Trajectory]) -> list[Tensor]:
    """Return each rollout's scores as [kinds, tokens], still on the device."""
    table = torch.stack([each.detach() for each in scores if each is not None])
    return list(table.split([rollout.length for rollout in batch], dim=1))


def note_scores(rollout: Trajectory, scores: list[list[float]]) -> None:
    rollout.log_probs, rollout.entropy, *values = map(torch.tensor, scores)
    if values:
        (rollout.values,) = values


def _all(groups: Groups) -> list[Trajectory]:
    return [rollout for group in groups for rollout in group]
