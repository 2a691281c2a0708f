"""Keeps the tokens of one call apart in int8 layers, for the checks that ask whether one token affects another.

On a GPU, bitsandbytes leaves a column unquantized for every token of a call if any of them has an outlier in it. So
one token changes how the others are rounded, by more than those checks allow, though nothing can be learned from it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefit.models.submodules import quantized_layers


@contextmanager
def without_outlier_columns(network: nn.Module) -> Iterator[None]:
    """Inside this context, int8 layers leave their inputs unquantized, as they do on a CPU."""
    layers = [each for each in quantized_layers(network) if each.weight.dtype == torch.int8]
    layers = [each for each in layers if "forward" not in vars(each)]
    for layer in layers:
        layer.forward = MethodType(_dequantized_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _dequantized_forward(layer: Any, inputs: Tensor) -> Tensor:
    scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB  # a layer's first call moves them
    weight = layer.weight.data.to(inputs.dtype).mul_(scales[:, None] / 127)
    return functional.linear(inputs, weight, None if layer.bias is None else layer.bias.to(inputs.dtype))
