"""A run's settings: their schema, and reading them from a file and the command line."""

from surefit.config.reading import ConfigSource, Draft, load_config
from surefit.config.schema import (
    HUB_ID,
    Adapter,
    Config,
    DataConfig,
    LoraAdapter,
    ModelConfig,
    OptimizerConfig,
    ParallelConfig,
    PromptAdapter,
    Source,
    TrainConfig,
    WatchdogConfig,
)

__all__ = [
    "HUB_ID",
    "Adapter",
    "Config",
    "ConfigSource",
    "DataConfig",
    "Draft",
    "LoraAdapter",
    "ModelConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "PromptAdapter",
    "Source",
    "TrainConfig",
    "WatchdogConfig",
    "load_config",
]
