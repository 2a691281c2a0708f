"""Objectives say what is learned from a step's examples."""

from collections.abc import Callable

from surefit.objectives.interface import Objective, Setting
from surefit.objectives.sft import Supervised

OBJECTIVES: dict[str, Callable[[Setting], Objective]] = {"sft": Supervised}

__all__ = ["OBJECTIVES", "Objective", "Setting"]
