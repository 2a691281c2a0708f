"""Gives each answer its reward: the weighted sum of what reward models and functions say."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Protocol

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import Reward, RLConfig
from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import liveness
from surefit.distributed.engine import Engine
from surefit.models.companion_configs import reward_architecture
from surefit.models.saved_model import ModelSource
from surefit.objectives.rl.rewards.functions import FunctionReward, load_function
from surefit.objectives.rl.rewards.reward_models import ModelReward, label_of
from surefit.objectives.rl.trajectory import Trajectory
from surefit.resolved_config import ResolvedConfig

MOST_UNSCORED_STEPS = 8  # in a row
STEPS_TO_APPLY = 3


class Source(Protocol):
    name: str
    digest: str  # of its weights or its code

    def __call__(self, groups: list[list[Trajectory]]) -> list[list[float | None]]: ...


@dataclass
class _History:
    """It is in the checkpoints, so that a run cannot be resumed past a verdict."""

    numbered: list[str] = field(default_factory=list)  # the sources that have given a number
    declined: list[str] = field(default_factory=list)  # those that have given None
    unscored_steps: int = 0  # in a row


def check_rewards(rewards: list[Reward], companions: dict[str, ModelSource]) -> None:
    """Import each function, and read each model's config. A model that an earlier stage has yet to make is left out."""
    for reward in rewards:
        if reward.function:
            load_function(reward.function)
        elif source := companions.get(reward.model or ""):
            label_of(reward, reward_architecture(source).config.id2label)


class Rewards:
    def __init__(self, config: ResolvedConfig, engine: Engine, compares_within_groups: bool) -> None:
        assert isinstance(config.objective, RLConfig)
        self._config = config.objective
        self._reporter = engine.reporter
        self._steps = config.corpus.steps.total
        self._may_skip = compares_within_groups
        self._sources: list[Source] = [
            (ModelReward if reward.model else FunctionReward)(reward, config, engine) for reward in self._config.rewards
        ]
        uses = Counter(source.name for source in self._sources)
        self._names = [
            f"{each.name}-{at}" if uses[each.name] > 1 else each.name for at, each in enumerate(self._sources)
        ]
        self._silent: dict[Trajectory, str] = {}  # the answers that have no reward, and which source gave none
        self._has_warned = False
        self._past = _History()
        self._has_judged_idle = False

    def scored(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        """Sets each answer's reward. Returns the groups, less the answers that have none."""
        liveness.enter("rewards")
        given = [self._numbers(name, source(groups)) for name, source in zip(self._names, self._sources, strict=True)]
        self._silent = {}
        for at, group in enumerate(groups):
            self._mix(group, [own[at] for own in given])
        if self._silent and not self._has_warned:
            self._has_warned = True
            self._reporter.warn(f"{self._first_silence()}; such answers are left out, and counted as `unscored`")
        return [kept for group in groups if (kept := [each for each in group if each.reward is not None])]

    def note_step(self, step: int, groups: list[list[Trajectory]]) -> None:
        """A step in which no answer has a reward makes no update. That must not be the rule."""
        past, is_empty = self._past, all(rollout.reward is None for rollout in chain(*groups))
        past.unscored_steps = past.unscored_steps + 1 if is_empty else 0
        if past.unscored_steps >= min(MOST_UNSCORED_STEPS, self._steps):
            raise self.none_scored(groups)
        if is_empty:
            self._reporter.warn(f"step {step} makes no update, since none of its answers has a reward")

    def check_each_applies(self, step: int, is_last: bool) -> None:
        """None says that a reward does not apply, which may hold for long. Nothing but NaN is a failed computation."""
        idle = [name for name in self._names if name not in self._past.numbered]
        if (broken := [name for name in idle if name not in self._past.declined]) and (
            is_last or step >= MOST_UNSCORED_STEPS
        ):
            hint = "mend it, or have it return None for the rows that it does not apply to"
            raise Diagnosis("bad-reward", f"by step {step}, {broken[0]} has given NaN for every answer", help=hint)
        idle = [name for name in idle if name not in broken]
        if idle and not self._has_judged_idle and (step >= STEPS_TO_APPLY or is_last):
            self._has_judged_idle, names = True, " and ".join(idle)
            self._reporter.warn(f"by step {step}, {names} has given None for every answer, and so has had no effect")

    def none_scored(self, groups: list[list[Trajectory]]) -> Diagnosis:
        hint = "None or NaN leaves an answer out; return a number for an answer that is merely bad"
        message = f"none of {sum(map(len, groups))} answers has a reward"
        return Diagnosis("bad-reward", message, saw=self._first_silence(), help=hint)

    def state(self) -> State[Piece]:
        return State(values={"digests": [source.digest for source in self._sources], "history": asdict(self._past)})

    def load_state(self, state: State[Stored]) -> None:
        # A checkpoint of the first release has no history.
        self._past = _History(**state.values.get("history", {"numbered": self._names}))
        for reward, source, digest in zip(self._config.rewards, self._sources, state.values["digests"], strict=True):
            if source.digest != digest and reward.function:  # mending one is a reason to stop and resume
                self._reporter.warn(f"the file of {reward.function} has changed since the checkpoint")
            elif source.digest != digest:
                message = f"the weights of {reward.model} are not those that have rewarded this run so far"
                raise Diagnosis("run-changed", message, help="restore them, or set output to a new folder")

    def _numbers(self, name: str, given: list[list[float | None]]) -> list[list[float | None]]:
        """Notes what kinds of value the source gave, and returns them with None for NaN."""
        past, found = (
            self._past,
            [[None if each is None or math.isnan(each) else each for each in own] for own in given],
        )
        if any(each is not None for each in chain(*found)):
            past.numbered = sorted({*past.numbered, name})
        if None in chain(*given):
            past.declined = sorted({*past.declined, name})
        return found

    def _mix(self, group: list[Trajectory], given: list[list[float | None]]) -> None:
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
                rollout.reward_parts = {self._names[at]: value for at, value in known.items()}

    def _first_silence(self) -> str:
        rollout, name = next(iter(self._silent.items()))
        return f"{name} gave None or NaN for {rollout.text[:120]!r}, an answer to {rollout.place}"
