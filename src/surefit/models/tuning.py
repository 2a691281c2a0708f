"""Gives layers of our own model instance a fused forward pass. Names, weights and the saved format stay as they are."""

from types import MethodType
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from surefit.kernels.gating import swiglu
from surefit.kernels.lora import lora_linear
from surefit.kernels.norm import rms_norm


def tune(network: nn.Module) -> None:
    for layer in network.modules():
        if _is_plain_lora(layer):
            layer.forward = MethodType(_lora_forward, layer)
        elif _computes_like(layer, LlamaRMSNorm):
            layer.forward = MethodType(_norm_forward, layer)
        elif _computes_like(layer, LlamaMLP) and isinstance(layer.act_fn, nn.SiLU | SiLUActivation):
            layer.forward = MethodType(_gated_forward, layer)


def untune(network: nn.Module) -> None:
    for layer in network.modules():
        if getattr(vars(layer).get("forward"), "__module__", None) == __name__:
            del layer.forward


def _computes_like(layer: nn.Module, known: type[nn.Module]) -> bool:
    """`transformers` copies a layer's code into every model that uses it, so equal code finds them all by no name."""
    found, expected = (getattr(kind.forward, "__code__", None) for kind in (type(layer), known))
    if found is None or expected is None or hasattr(type(layer).forward, "__wrapped__") or "forward" in vars(layer):
        return False
    return (found.co_code, found.co_names, found.co_consts) == (expected.co_code, expected.co_names, expected.co_consts)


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


def _norm_forward(layer: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, layer.weight, layer.variance_epsilon)


def _gated_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.down_proj(swiglu(layer.gate_proj(x), layer.up_proj(x)))
