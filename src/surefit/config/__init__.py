"""A run's settings: their schema, and reading them from a file and the command line."""

from surefit.config.data import DataConfig, Source
from surefit.config.load import ConfigSource, Draft, load_config
from surefit.config.objectives import (
    DPOConfig,
    GRPOConfig,
    ObjectiveConfig,
    PPOConfig,
    Reward,
    RewardModelingConfig,
    RLConfig,
    SFTConfig,
)
from surefit.config.optimizer import OptimizerConfig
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
    "DPOConfig",
    "DataConfig",
    "Draft",
    "GRPOConfig",
    "LoraAdapter",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimizerConfig",
    "PPOConfig",
    "ParallelConfig",
    "PromptAdapter",
    "RLConfig",
    "Reward",
    "RewardModelingConfig",
    "SFTConfig",
    "Source",
    "TrainConfig",
    "WatchdogConfig",
    "load_config",
]
