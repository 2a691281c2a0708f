"""Gives layers of our own model instance a fused forward pass. Names, weights and the saved format stay as they are."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from surefit.kernels.dropout import dropout
from surefit.kernels.gating import swiglu
from surefit.kernels.lora import lora_linear, with_update
from surefit.kernels.norm import rms_norm
from surefit.kernels.precision import compute_dtype
from surefit.kernels.products import linear, prefers_onednn, takes_onednn
from surefit.kernels.rotary import rotated
from surefit.models.parts import quantized_layers

ROTATION = "apply_rotary_pos_emb"


def tune(network: nn.Module) -> None:
    quantized = set(quantized_layers(network))
    for layer in network.modules():
        if "forward" not in vars(layer) and (forward := _fused_forward(layer, quantized)):
            layer.forward = MethodType(forward, layer)


def untune(network: nn.Module) -> None:
    for layer in network.modules():
        if getattr(vars(layer).get("forward"), "__module__", None) == __name__:
            del layer.forward


def _fused_forward(layer: Any, quantized: set[nn.Module]) -> Callable[..., Any] | None:
    if _is_plain_lora(layer, quantized):
        return _lora_forward
    if _computes_like(layer, LlamaRMSNorm):
        return _norm_forward
    if _computes_like(layer, T5LayerNorm):
        return _t5_norm_forward
    if _computes_like(layer, LlamaMLP) and isinstance(layer.act_fn, nn.SiLU | SiLUActivation):
        return _gated_forward
    if type(layer) is NewGELUActivation:
        return _gelu_forward
    if type(layer) is nn.Linear and prefers_onednn():
        return _linear_forward
    if type(layer) is nn.Dropout:
        return _dropout_forward
    return _attention_forward if _with_our_rotation(type(layer).forward) else None


def _computes_like(layer: nn.Module, known: type[nn.Module]) -> bool:
    """`transformers` copies a layer's code into every model that uses it, so equal code finds them all by no name."""
    found, expected = (getattr(kind.forward, "__code__", None) for kind in (type(layer), known))
    if found is None or expected is None or hasattr(type(layer).forward, "__wrapped__"):
        return False
    return (found.co_code, found.co_names, found.co_consts) == (expected.co_code, expected.co_names, expected.co_consts)


def _is_plain_lora(layer: Any, quantized: set[nn.Module]) -> bool:
    return (
        isinstance(layer, lora.LoraLayer)
        and ((type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear) or layer.base_layer in quantized)
        and not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
        and not layer.lora_variant
        and layer.lora_B["default"].bias is None
    )


def _lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs)
    base, drop, scale = layer.base_layer, layer.lora_dropout["default"], layer.scaling["default"]
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if type(base) is nn.Linear and not (drop.training and getattr(drop, "p", 0)):
        return lora_linear(inputs, base.weight, base.bias, a, b, scale)
    return with_update(base(inputs), drop(inputs), a, b, scale)


def _linear_forward(layer: Any, inputs: Tensor) -> Tensor:
    if takes_onednn(inputs, layer.out_features):
        return linear(inputs, layer.weight, layer.bias)
    return nn.Linear.forward(layer, inputs)


def _norm_forward(layer: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, layer.weight, layer.variance_epsilon)


def _t5_norm_forward(layer: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, layer.weight, layer.variance_epsilon).to(layer.weight.dtype)


def _gated_forward(layer: Any, x: Tensor) -> Tensor:
    x = x.to(compute_dtype(x))  # or each projection would make and keep a copy
    return layer.down_proj(swiglu(layer.gate_proj(x), layer.up_proj(x)))


def _gelu_forward(_: Any, inputs: Tensor) -> Tensor:
    return functional.gelu(inputs, approximate="tanh")


def _dropout_forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.training and 0 < layer.p < 1 and inputs.is_cpu:
        return dropout(inputs, layer.p)
    return nn.Dropout.forward(layer, inputs)


def _attention_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Only a packed pass, which has no cache, can do without the decorators of the class's own."""
    forward = _with_our_rotation(type(layer).forward)
    if not (forward and "packing" in kwargs):
        return type(layer).forward(layer, *args, **kwargs)
    if (hidden := kwargs.get("hidden_states")) is not None:
        kwargs["hidden_states"] = hidden.to(compute_dtype(hidden))
    return forward(layer, *args, **kwargs)


@cache
def _with_our_rotation(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """The same code, in a copy of its module's names where that of the rotation means ours."""
    own = inspect.unwrap(forward)
    if not isinstance(own, FunctionType) or ROTATION not in own.__code__.co_names:
        return None
    theirs = own.__globals__.get(ROTATION)
    parameters = list(inspect.signature(getattr(theirs, "forward", theirs) or print).parameters)
    if not theirs or parameters[:4] != ["q", "k", "cos", "sin"] or not _rotates_alike(theirs):
        return None

    def ours(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or cos.dim() != 3 or cos.shape[-1] != q.shape[-1]:
            return theirs(q, k, cos, sin, *args, **kwargs)
        return rotated(q, cos, sin), rotated(k, cos, sin)

    copy = FunctionType(
        own.__code__, own.__globals__ | {ROTATION: ours}, own.__name__, own.__defaults__, own.__closure__
    )
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy


def _rotates_alike(theirs: Callable[..., Any]) -> bool:
    heads, cos, sin = torch.arange(96.0).sin().view(3, 1, 4, 8)
    try:
        found = theirs(heads[None], heads[None], cos, sin)[0]
    except RuntimeError:  # its angles have another shape
        return False
    return found.shape == (1, 1, 4, 8) and torch.allclose(found, rotated(heads[None], cos, sin), atol=1e-6)
