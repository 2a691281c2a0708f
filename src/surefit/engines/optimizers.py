"""Builds an optimizer, and names its state by parameter."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefit.checkpoints.store import State
from surefit.config import OptimizerConfig


def build_optimizer(parameters: dict[str, nn.Parameter], config: OptimizerConfig) -> Optimizer:
    # Biases and the gains of norms do not decay.
    matrices = [parameter for parameter in parameters.values() if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters.values() if parameter.ndim <= 1]
    pairs = ((matrices, config.weight_decay), (vectors, 0.0))
    groups = [{"params": members, "weight_decay": decay} for members, decay in pairs if members]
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


def optimizer_state(optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> State:
    state, seen = State(), set()
    for name, parameter in parameters.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                # 8-bit states share their code tables, and safetensors stores no tensor under two names.
                state.tensors[f"{name}/{key}"] = value.clone() if value.data_ptr() in seen else value
                seen.add(value.data_ptr())
            else:
                state.values[f"{name}/{key}"] = value
    return state


def load_optimizer_state(optimizer: Optimizer, parameters: dict[str, nn.Parameter], state: State) -> None:
    optimizer.state.clear()
    entries: dict[str, Any] = state.tensors | state.values
    for path, value in entries.items():
        name, _, key = path.rpartition("/")
        parameter = parameters[name]
        optimizer.state[parameter][key] = value.to(parameter.device, copy=True) if isinstance(value, Tensor) else value
