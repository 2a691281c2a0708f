"""Engines run an objective's work on the hardware."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from surefit.config import OptimizerConfig
from surefit.distributed.engines.ddp import DDPLearner
from surefit.distributed.engines.deepspeed import DeepSpeedLearner
from surefit.distributed.engines.fsdp import FSDPLearner
from surefit.distributed.engines.learner import Learner
from surefit.distributed.engines.single import SingleDeviceLearner
from surefit.distributed.interface import NonFinite, Parameters, Site, Update, Work

Result = TypeVar("Result")

ENGINES: dict[str, type[Learner]] = {
    "single": SingleDeviceLearner,
    "ddp": DDPLearner,
    "fsdp": FSDPLearner,
    "deepspeed": DeepSpeedLearner,
}


class Engine:
    """All of a run's models go through one of these, so one layout governs them all."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.learners: dict[nn.Module, Learner] = {}

    def attach(self, module: nn.Module, parameters: Parameters, optimizer: OptimizerConfig) -> Learner:
        """`parameters` may be called again once the module is wrapped, since sharding replaces them."""
        self.learners[module] = ENGINES[self.site.parallel.engine](self.site, module, parameters, optimizer)
        return self.learners[module]

    def call(self, module: nn.Module, function: Callable[[], Result]) -> Result:
        """Runs a function that uses an attached module, without gradients. Every rank must run the same one."""
        return self.learners[module].call(function)

    def close(self) -> None:
        while self.learners:
            self.learners.popitem()[1].close()


__all__ = ["ENGINES", "Engine", "Learner", "NonFinite", "Site", "Update", "Work"]
