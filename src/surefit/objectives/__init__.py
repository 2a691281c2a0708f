"""Objectives say what is learned from a step's examples."""

from collections.abc import Callable

from surefit.objectives.base import Objective, Setting
from surefit.objectives.dpo import DPO
from surefit.objectives.reward_model import RewardModeling
from surefit.objectives.rl.grpo import GRPO
from surefit.objectives.rl.ppo import PPO
from surefit.objectives.sft import SFT

OBJECTIVES: dict[str, Callable[[Setting], Objective]] = {
    "sft": SFT,
    "reward": RewardModeling,
    "dpo": DPO,
    "ppo": PPO,
    "grpo": GRPO,
}

__all__ = ["OBJECTIVES", "Objective", "Setting"]
