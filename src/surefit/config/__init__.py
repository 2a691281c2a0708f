"""A run's settings: their schema, and reading them from a file and the command line."""

from surefit.config.reading import ConfigSource, Draft, load_config
from surefit.config.schema import (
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
