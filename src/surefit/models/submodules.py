"""Finds and adjusts the parts of a loaded model: its quantized layers, embeddings and score heads."""

import sys
from typing import Any

import torch
from torch import nn

from surefit.core.diagnoses import Diagnosis


def base_model(network: Any) -> Any:
    """Return the `transformers` model inside peft's wrapper, with any LoRA layers in it."""
    return network.get_base_model() if hasattr(network, "get_base_model") else network


def quantized_layers(network: nn.Module) -> list[Any]:
    if "bitsandbytes" not in sys.modules:
        return []
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    return [layer for layer in network.modules() if isinstance(layer, Linear4bit | Linear8bitLt)]


def set_training(network: nn.Module, training: bool) -> None:
    """Switch dropout on or off.

    Quantized layers stay in training mode. In evaluation mode on a CPU, bitsandbytes 0.50 computes int8 layers another
    way, and repacks 4-bit weights into a form that it cannot train.
    """
    network.train(training)
    for layer in quantized_layers(network):
        layer.training = True


def grow_embeddings(base: Any, tokens: int) -> None:
    """Grow the embeddings to hold this many tokens. New rows start at the mean of the old ones."""
    known = base.get_input_embeddings().weight.shape[0]
    if tokens <= known:
        return
    inputs, outputs = base.get_input_embeddings(), base.get_output_embeddings()
    untied = None if outputs is None or inputs.weight is outputs.weight else outputs.weight.detach().clone()
    base.resize_token_embeddings(tokens, mean_resizing=False)
    if untied is not None:
        # Resizing ties the two if the config says so, even where the weights differ, as flan-t5's do.
        new_rows = untied.new_empty(tokens - known, untied.shape[1])
        base.get_output_embeddings().weight = nn.Parameter(torch.cat([untied, new_rows]))
    with torch.no_grad():
        for layer in filter(None, (base.get_input_embeddings(), base.get_output_embeddings())):
            for tensor in layer.parameters():
                tensor[known:] = tensor[:known].mean(0, dtype=torch.float32)


def score_heads(base: Any) -> list[str]:
    """Name the modules that a sequence classifier adds to a pretrained model."""
    names = [name for name, part in base.named_children() if part is not base.base_model and list(part.parameters())]
    return names + [f"{base.base_model_prefix}.pooler"] * bool(getattr(base.base_model, "pooler", None))


def missing_head_error(name: str, tensor: str) -> Diagnosis:
    message, saw = f"{name} has no trained head to score with", f"{tensor} is missing, and would be random"
    return Diagnosis("bad-reward", message, saw=saw, help="train one with objective.type: reward, and name that run")
