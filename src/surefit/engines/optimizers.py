"""Builds an optimizer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefit.config import OptimizerConfig

Shapes = Mapping[str, tuple[int, ...]]  # of the whole parameters, since a shard may be flat


def parameter_groups(tensors: Mapping[str, Tensor], shapes: Shapes, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Biases and the gains of norms do not decay."""
    matrices = [tensor for name, tensor in tensors.items() if len(shapes[name]) > 1]
    vectors = [tensor for name, tensor in tensors.items() if len(shapes[name]) <= 1]
    pairs = ((matrices, config.weight_decay), (vectors, 0.0))
    return [{"params": members, "weight_decay": decay} for members, decay in pairs if members]


def build_optimizer(tensors: Mapping[str, Tensor], shapes: Shapes, config: OptimizerConfig) -> Optimizer:
    groups = parameter_groups(tensors, shapes, config)
    assert isinstance(config.lr, float)
    match config.name:
        case "adamw":
            return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        case "adamw_8bit":
            from bitsandbytes.optim import AdamW8bit

            return AdamW8bit(groups, config.lr, config.betas, config.eps)
        case "adafactor":
            from transformers.optimization import Adafactor

            # torch's Adafactor scales the rate by each weight's size, so a LoRA matrix of zeros would hardly move.
            return Adafactor(groups, config.lr, scale_parameter=False, relative_step=False)
        case "sgd":
            return torch.optim.SGD(groups, config.lr, config.momentum)
