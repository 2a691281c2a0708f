"""Gives layers of our own model instance a fused forward pass. Names, weights and the saved format stay as they are."""

from types import MethodType
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from surefit.kernels.lora import lora_linear


def tune(network: nn.Module) -> None:
    for layer in network.modules():
        if _is_plain_lora(layer):
            layer.forward = MethodType(_lora_forward, layer)


def untune(network: nn.Module) -> None:
    for layer in network.modules():
        if getattr(vars(layer).get("forward"), "__module__", None) == __name__:
            del layer.forward


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(layer) is lora.Linear
        and type(layer.base_layer) is nn.Linear
        and not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
        and not layer.lora_variant
        and isinstance(layer.lora_dropout["default"], nn.Identity)
        and layer.lora_B["default"].bias is None
    )


def _lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs)
    base, a, b = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    return lora_linear(inputs, base.weight, base.bias, a.weight, b.weight, layer.scaling["default"])
