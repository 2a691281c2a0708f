"""Gives each answer its reward: the weighted sum of what reward models and functions say."""

from collections import Counter
from typing import Protocol

from surefit.checkpoints.state import Piece, State, Stored
from surefit.config import Reinforcement
from surefit.diagnoses import Diagnosis
from surefit.events.pulse import pulse
from surefit.objectives.interface import Setting
from surefit.objectives.rewards.functions import FunctionReward
from surefit.objectives.rewards.judges import ModelReward
from surefit.objectives.rollouts import Rollout


class Source(Protocol):
    name: str
    digest: str | None  # of what must not change while a run goes on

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

    def scored(self, groups: list[list[Rollout]]) -> list[list[Rollout]]:
        """Sets each answer's reward. Returns the groups, less the answers that have none."""
        pulse.enter("rewards")
        given = [source(groups) for source in self._sources]
        self._silent = {}
        for at, group in enumerate(groups):
            self._mix(group, [own[at] for own in given])
        if self._silent and not self._has_warned:
            self._has_warned = True
            self._gate.warn(f"{self._first_silence()}; such answers are left out, and counted as `unscored`")
        return [kept for group in groups if (kept := [each for each in group if each.reward is not None])]

    def none_scored(self, groups: list[list[Rollout]]) -> Diagnosis:
        hint = "None or NaN leaves an answer out; return a number for an answer that is merely bad"
        message = f"none of {sum(map(len, groups))} answers has a reward"
        return Diagnosis("bad-reward", message, saw=self._first_silence(), help=hint)

    def state(self) -> State[Piece]:
        return State(values={"digests": [source.digest for source in self._sources]})

    def require_same(self, state: State[Stored]) -> None:
        for reward, source, digest in zip(self._config.rewards, self._sources, state.values["digests"], strict=True):
            if source.digest != digest:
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
            rollout.reward = sum(self._config.rewards[at].weight * value for at, value in known.items())
            rollout.reward -= 0.0 if rollout.finished else self._config.unfinished_penalty
            if len(given) > 1:
                rollout.parts = {self._names[at]: value for at, value in known.items()}

    def _first_silence(self) -> str:
        rollout, name = next(iter(self._silent.items()))
        return f"{name} gave None or NaN for {rollout.text[:120]!r}, an answer to {rollout.place}"
