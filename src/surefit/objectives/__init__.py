"""Objectives say what is learned from a step's examples."""

from collections.abc import Callable

from surefit.objectives.dpo import Preference
from surefit.objectives.grpo import Grpo
from surefit.objectives.interface import Objective, Setting
from surefit.objectives.ppo import Ppo
from surefit.objectives.reward import RewardModelling
from surefit.objectives.sft import Supervised

OBJECTIVES: dict[str, Callable[[Setting], Objective]] = {
    "sft": Supervised,
    "reward": RewardModelling,
    "dpo": Preference,
    "ppo": Ppo,
    "grpo": Grpo,
}

__all__ = ["OBJECTIVES", "Objective", "Setting"]
