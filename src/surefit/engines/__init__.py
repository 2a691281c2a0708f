"""Engines run an objective's work on the hardware."""

from collections.abc import Callable

from surefit.engines.interface import Engine, Learner, Update, Work
from surefit.engines.single import SingleEngine
from surefit.events import Emit
from surefit.models.hardware import Hardware

ENGINES: dict[str, Callable[[Hardware, Emit], Engine]] = {"single": SingleEngine}

__all__ = ["ENGINES", "Engine", "Learner", "Update", "Work"]
