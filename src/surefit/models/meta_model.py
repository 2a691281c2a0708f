"""Opens an exported model as `load_saved_model` does, but allocates no memory for a whole model's weights."""

from typing import Any

import torch
from torch import nn

from surefit.config import ModelConfig
from surefit.core.events import Emit
from surefit.models.architecture import Architecture
from surefit.models.hardware import Hardware
from surefit.models.saved_model import (
    LoadedModel,
    is_adapter,
    load_saved_model,
    stored_architecture,
    tokenizer_of,
    with_adapter,
)


def load_without_weights(name: str, model: ModelConfig, emit: Emit) -> LoadedModel:
    """The result cannot be run. An adapter's own tensors are loaded, and all others have only their shapes."""
    if not is_adapter(name):
        return load_saved_model(name, model, Hardware(torch.device("meta"), "fp32"), torch.float32, emit)
    architecture, tokenizer = stored_architecture(name, model), tokenizer_of(name, model)
    hardware = Hardware(torch.device("cpu"), "fp32")
    network = with_adapter(weightless_network(architecture, model), name, tokenizer, hardware)
    return LoadedModel(network, tokenizer, architecture, hardware)


def weightless_network(architecture: Architecture, model: ModelConfig) -> Any:
    """Build the model with each tensor as a view of one number. `peft` reads values, so the meta device won't do."""
    network = architecture.skeleton(model.trust_remote_code)
    views: dict[torch.Tensor, nn.Parameter] = {}
    for layer in network.modules():
        for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, views.setdefault(weight, nn.Parameter(torch.ones(()).expand(weight.shape))))
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, torch.zeros((), dtype=buffer.dtype).expand(buffer.shape))
    return network
