"""A run's settings: their schema, and reading them from a file and the command line."""

from surefit.config.data import DataConfig, Source
from surefit.config.objectives import (
    DpoObjective,
    GrpoObjective,
    ObjectiveSection,
    PpoObjective,
    Reinforcement,
    Reward,
    RewardObjective,
    SftObjective,
)
from surefit.config.optimizer import OptimizerConfig
from surefit.config.reading import ConfigSource, Draft, load_config
from surefit.config.schema import (
    DEFAULT_BATCH_SIZE,
    HUB_ID,
    ONE_PROCESS,
    Adapter,
    Config,
    LoraAdapter,
    ModelConfig,
    ParallelConfig,
    PromptAdapter,
    TrainConfig,
    WatchdogConfig,
)

__all__ = [
    "DEFAULT_BATCH_SIZE",
    "HUB_ID",
    "ONE_PROCESS",
    "Adapter",
    "Config",
    "ConfigSource",
    "DataConfig",
    "DpoObjective",
    "Draft",
    "GrpoObjective",
    "LoraAdapter",
    "ModelConfig",
    "ObjectiveSection",
    "OptimizerConfig",
    "ParallelConfig",
    "PpoObjective",
    "PromptAdapter",
    "Reinforcement",
    "Reward",
    "RewardObjective",
    "SftObjective",
    "Source",
    "TrainConfig",
    "WatchdogConfig",
    "load_config",
]
