"""The learning rate, as a function of the step alone."""

import math

from surefit.config import OptimizerConfig
from surefit.config.intervals import steps_in


def learning_rate(config: OptimizerConfig, step: int, total: int) -> float:
    """Steps count from 1. Warmup reaches the full rate at its last step; decay ends one step after its last."""
    assert isinstance(config.lr, float)
    warmup = steps_in(config.warmup_steps, total)
    if step <= warmup:
        rises = {"linear": step / warmup, "quadratic": (step / warmup) ** 2, "log": math.log(step + 1, max(2, warmup))}
        return config.lr * (config.warmup_from + (1 - config.warmup_from) * min(1, rises[config.warmup_shape]))
    end = total if config.decay_end is None else steps_in(config.decay_end, total)
    start = warmup if config.decay_steps is None else max(warmup, end - steps_in(config.decay_steps, total))
    through = 1 if step > end else max(0, step - 1 - start) / max(1, end - start)
    shapes = {"constant": 1.0, "linear": 1 - through, "cosine": (1 + math.cos(math.pi * through)) / 2}
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * shapes[config.schedule])
