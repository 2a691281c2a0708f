"""Gives layers of our own model instance a fused forward pass. Names, weights and the saved format stay as they are."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import GELUTanh, NewGELUActivation, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from surefit.kernels.dropout import dropout
from surefit.kernels.lora import Frozen, lora_linears, stacked, with_update
from surefit.kernels.matmul import linear, prefers_onednn, takes_onednn
from surefit.kernels.norm import residual_rms_norm, rms_norm
from surefit.kernels.precision import compute_dtype
from surefit.kernels.rotary import rotated
from surefit.kernels.swiglu import gated
from surefit.kernels.transfer import to_device
from surefit.models.parts import quantized_layers

ROTATION = "apply_rotary_pos_emb"


def fuse_layers(network: nn.Module) -> None:
    quantized = set(quantized_layers(network))
    for layer in network.modules():
        if "forward" not in vars(layer) and (forward := _fused_forward(layer, quantized)):
            layer.forward = MethodType(forward, layer)
        if isinstance(layer, TrainableTokensLayer):
            vars(layer)["get_merged_weights"] = MethodType(_table_with_trained_rows, layer)


def unfuse_layers(network: nn.Module) -> None:
    for layer in network.modules():
        if getattr(vars(layer).get("forward"), "__module__", None) == __name__:
            del layer.forward
        if isinstance(layer, TrainableTokensLayer):
            vars(layer).pop("get_merged_weights", None)


def _fused_forward(layer: Any, quantized: set[nn.Module]) -> Callable[..., Any] | None:
    if _is_plain_lora(layer, quantized):
        return _lora_forward
    if _computes_like(layer, LlamaRMSNorm):
        return _norm_forward
    if _computes_like(layer, T5LayerNorm):
        return _t5_norm_forward
    if _computes_like(layer, LlamaMLP) and isinstance(layer.act_fn, nn.SiLU | SiLUActivation | GELUTanh):
        return _gated_forward
    if _is_plain_block(layer):
        return _block_forward
    if type(layer) is NewGELUActivation:
        return _gelu_forward
    if type(layer) is nn.Linear and prefers_onednn():
        return _linear_forward
    if type(layer) is nn.Dropout:
        return _dropout_forward
    return _attention_forward if _with_our_rotation(type(layer).forward) else None


def _computes_like(layer: nn.Module, known: type[nn.Module], decorated: bool = False) -> bool:
    """`transformers` copies a layer's code into every model that uses it, so equal code finds them all by no name."""
    found, expected = (getattr(inspect.unwrap(kind.forward), "__code__", None) for kind in (type(layer), known))
    if found is None or expected is None or (hasattr(type(layer).forward, "__wrapped__") and not decorated):
        return False
    return (found.co_code, found.co_names, found.co_consts) == (expected.co_code, expected.co_names, expected.co_consts)


def _is_plain_block(layer: Any) -> bool:
    return _computes_like(layer, LlamaDecoderLayer, decorated=True) and all(
        _computes_like(norm, LlamaRMSNorm) for norm in (layer.input_layernorm, layer.post_attention_layernorm)
    )


def _is_hooked(layer: nn.Module) -> bool:
    """Such a layer must be called on its own: ZeRO-3 and the search for a non-finite value hook every one."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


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
    if _is_one_product(layer):
        return lora_linears(inputs, [_frozen(layer)], *stacked([[a], [b]], compute_dtype(inputs)))[0]
    return with_update(base(inputs), drop(inputs), a, b, scale)


def _is_one_product(layer: Any) -> bool:
    drop = layer.lora_dropout["default"]
    return type(layer.base_layer) is nn.Linear and not (drop.training and getattr(drop, "p", 0))


def _frozen(layer: Any) -> Frozen:
    base = layer.base_layer
    return Frozen(base.weight, base.bias, layer.scaling["default"])


def _can_join(layer: Any) -> bool:
    return (
        getattr(getattr(layer, "forward", None), "__func__", None) is _lora_forward
        and not (layer.disable_adapters or layer.merged or _is_hooked(layer))
        and _is_one_product(layer)
    )


@contextmanager
def _projections_joined(owner: nn.Module, inputs: Tensor, readers: Sequence[str], last: str) -> Iterator[None]:
    """LoRA layers among the `readers` of `inputs` are computed at once, and the adapter of `last` is cast with them.

    Meanwhile those names of the owner mean functions that hand out the results, so that its own code can run.
    """
    children: dict[str, Any] = owner._modules
    names = [name for name in readers if _can_join(children.get(name))]
    names = [name for name in names if children[name].r == children[names[0]].r]
    if not names:
        yield
        return
    layers, following = [children[name] for name in names], [children[last]] if _can_join(children.get(last)) else []
    groups = [
        [getattr(layer, side)["default"].weight for layer in group]
        for group in filter(None, (layers, following))
        for side in ("lora_A", "lora_B")
    ]
    a, b, *of_last = stacked(groups, inputs.dtype)

    def computed(layer: nn.Module, outputs: Tensor, given: Tensor) -> Tensor:
        return outputs if given is inputs else layer(given)

    results = zip(names, layers, lora_linears(inputs, list(map(_frozen, layers)), a, b), strict=True)
    stand_ins: dict[str, Any] = {name: partial(computed, layer, outputs) for name, layer, outputs in results}
    if following:
        stand_ins[last] = lambda given: lora_linears(given, [_frozen(children[last])], *of_last)[0]
    vars(owner).update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del vars(owner)[name]


def _table_with_trained_rows(layer: Any, adapters: Sequence[str]) -> Tensor:
    """peft sends the rows' numbers to the device for every call, and waits for it each time."""
    table, known = layer.base_layer.weight, vars(layer).setdefault("rows_on_device", {})
    for name in (name for name in adapters if name in layer.trainable_tokens_delta):
        if (key := (name, table.device)) not in known:
            known[key] = to_device(torch.tensor(layer.token_indices[name]), table.device)
        table = table.index_copy(0, known[key], layer.trainable_tokens_delta[name].to(table))
    return table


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
    with _projections_joined(layer, x, ("gate_proj", "up_proj"), "down_proj"):
        return layer.down_proj(gated(layer.gate_proj(x), layer.up_proj(x), isinstance(layer.act_fn, GELUTanh)))


def _block_forward(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    """In a packed pass, each normalization takes the residual sum beside it into its own pass over memory."""
    first, second = layer.input_layernorm, layer.post_attention_layernorm
    recomputes = getattr(layer, "gradient_checkpointing", False)  # transformers 5.27 does that in the class's `forward`
    if len(args) != 1 or "packing" not in kwargs or recomputes or _is_hooked(first) or _is_hooked(second):
        return type(layer).forward(layer, *args, **kwargs)
    hidden, residual = residual_rms_norm(args[0], None, first.weight, first.variance_epsilon)
    hidden, _ = layer.self_attn(hidden_states=hidden, **kwargs)
    hidden, residual = residual_rms_norm(residual, hidden, second.weight, second.variance_epsilon)
    return residual + layer.mlp(hidden)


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
    if (hidden := kwargs.get("hidden_states")) is None:
        return forward(layer, *args, **kwargs)
    kwargs["hidden_states"] = hidden = hidden.to(compute_dtype(hidden))
    with _projections_joined(layer, hidden, ("q_proj", "k_proj", "v_proj"), "o_proj"):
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
        if args or kwargs or cos.dim() != 3 or cos.shape[-1] != q.shape[-1] or q.dtype != k.dtype:
            return theirs(q, k, cos, sin, *args, **kwargs)
        return rotated(q, k, cos, sin)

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
    ours = rotated(heads[None], heads[None], cos, sin)[0]
    return found.shape == ours.shape and torch.allclose(found, ours, atol=1e-6)
