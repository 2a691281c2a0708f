"""The learning rate, as a function of the step alone."""

import math

from surefit.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, total: int) -> float:
    """Steps count from 1. Warmup reaches the full rate at its last step, and no step has a rate of zero."""
    assert isinstance(config.lr, float)
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    through = (step - 1 - config.warmup_steps) / (total - config.warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - through, "cosine": (1 + math.cos(math.pi * through)) / 2}
    return config.lr * shapes[config.schedule]
