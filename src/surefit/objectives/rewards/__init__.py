"""Gives each answer its reward: the weighted sum of what reward models and functions say."""

from collections import Counter
from itertools import chain
from typing import Protocol

from surefit.checkpoints.state import Piece, State, Stored
from surefit.config import Reinforcement
from surefit.diagnoses import Diagnosis
from surefit.events.pulse import pulse
from surefit.objectives.interface import Setting
from surefit.objectives.rewards.functions import FunctionReward
from surefit.objectives.rewards.judges import ModelReward
from surefit.objectives.rollouts import Rollout

MOST_UNSCORED_STEPS = 8  # in a row
STEPS_TO_APPLY = 3


class Source(Protocol):
    name: str
    digest: str  # of its weights or its code

    def __call__(self, groups: list[list[Rollout]]) -> list[list[float | None]]: ...


class Rewards:
    def __init__(self, setting: Setting, compares_within_groups: bool) -> None:
        config = setting.config.objective
        assert isinstance(config, Reinforcement)
        self._config = config
        self._gate = setting.gate
        self._may_skip = compares_within_groups
        self._sources: list[Source] = [
            (ModelReward if reward.model else FunctionReward)(reward, setting) for reward in config.rewards
        ]
        uses = Counter(source.name for source in self._sources)
        self._names = [
            f"{each.name}-{at}" if uses[each.name] > 1 else each.name for at, each in enumerate(self._sources)
        ]
        self._silent: dict[Rollout, str] = {}  # the answers that have no reward, and which source gave none
        self._has_warned = False
        self._idle = set(self._names)  # the sources that have yet to give a number
        self._has_scored, self._unscored_steps = False, 0

    def scored(self, groups: list[list[Rollout]]) -> list[list[Rollout]]:
        """Sets each answer's reward. Returns the groups, less the answers that have none."""
        pulse.enter("rewards")
        given = [source(groups) for source in self._sources]
        self._silent = {}
        self._idle -= {name for name, own in zip(self._names, given, strict=True) if set(chain(*own)) != {None}}
        for at, group in enumerate(groups):
            self._mix(group, [own[at] for own in given])
        if self._silent and not self._has_warned:
            self._has_warned = True
            self._gate.warn(f"{self._first_silence()}; such answers are left out, and counted as `unscored`")
        return [kept for group in groups if (kept := [each for each in group if each.reward is not None])]

    def note_step(self, step: int, groups: list[list[Rollout]]) -> None:
        """A step in which no answer has a reward makes no update. That must not be the rule."""
        is_empty = all(rollout.reward is None for rollout in chain(*groups))
        self._unscored_steps = self._unscored_steps + 1 if is_empty else 0
        if not self._has_scored or self._unscored_steps >= MOST_UNSCORED_STEPS:
            raise self.none_scored(groups)
        if is_empty:
            self._gate.warn(f"step {step} makes no update, since none of its answers has a reward")

    def warn_of_idle(self, step: int, is_last: bool) -> None:
        if self._idle and (step >= STEPS_TO_APPLY or is_last):
            names, self._idle = " and ".join(sorted(self._idle)), set()
            self._gate.warn(f"by step {step}, {names} has given None for every answer, and so has had no effect")

    def none_scored(self, groups: list[list[Rollout]]) -> Diagnosis:
        hint = "None or NaN leaves an answer out; return a number for an answer that is merely bad"
        message = f"none of {sum(map(len, groups))} answers has a reward"
        return Diagnosis("bad-reward", message, saw=self._first_silence(), help=hint)

    def state(self) -> State[Piece]:
        return State(values={"digests": [source.digest for source in self._sources]})

    def load_state(self, state: State[Stored]) -> None:
        self._has_scored = True  # or there would be no checkpoint
        for reward, source, digest in zip(self._config.rewards, self._sources, state.values["digests"], strict=True):
            if source.digest != digest and reward.function:  # mending one is a reason to stop and resume
                self._gate.warn(f"the file of {reward.function} has changed since the checkpoint")
            elif source.digest != digest:
                message = f"the weights of {reward.model} are not those that have rewarded this run so far"
                raise Diagnosis("run-changed", message, help="restore them, or set output to a new folder")

    def _mix(self, group: list[Rollout], given: list[list[float | None]]) -> None:
        """A source that says nothing of a whole group does not apply to its prompt, and shifts no advantage there."""
        applying = [at for at, own in enumerate(given) if not self._may_skip or set(own) != {None}]
        for number, rollout in enumerate(group):
            values = {at: given[at][number] for at in applying or [0]}
            known = {at: value for at, value in values.items() if value is not None}
            if len(known) < len(values):
                self._silent[rollout] = self._names[min(values.keys() - known.keys())]
                continue
            self._has_scored = True
            rollout.reward = sum(self._config.rewards[at].weight * value for at, value in known.items())
            rollout.reward -= 0.0 if rollout.finished else self._config.unfinished_penalty
            if len(given) > 1:
                rollout.parts = {self._names[at]: value for at, value in known.items()}

    def _first_silence(self) -> str:
        rollout, name = next(iter(self._silent.items()))
        return f"{name} gave None or NaN for {rollout.text[:120]!r}, an answer to {rollout.place}"
