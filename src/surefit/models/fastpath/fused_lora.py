"""A fused forward pass for peft's LoRA layers, and a way to compute several that read one input together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from surefit.kernels.lora import FrozenLinear, add_lora_update, lora_linears, stacked
from surefit.kernels.matmul import compute_dtype


def has_hooks(layer: nn.Module) -> bool:
    """A layer with hooks must be called on its own. ZeRO-3 and the search for a non-finite value hook every layer."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks)


def is_plain_lora(layer: Any, quantized: set[nn.Module]) -> bool:
    return (
        isinstance(layer, lora.LoraLayer)
        and ((type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear) or layer.base_layer in quantized)
        and not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
        and not layer.lora_variant
        and layer.lora_B["default"].bias is None
    )


def lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs)
    base, drop, scale = layer.base_layer, layer.lora_dropout["default"], layer.scaling["default"]
    a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    if _is_dense_without_dropout(layer):
        return lora_linears(inputs, [_frozen(layer)], *stacked([[a], [b]], compute_dtype(inputs)))[0]
    return add_lora_update(base(inputs), drop(inputs), a, b, scale)


def _is_dense_without_dropout(layer: Any) -> bool:
    drop = layer.lora_dropout["default"]
    return type(layer.base_layer) is nn.Linear and not (drop.training and getattr(drop, "p", 0))


def _frozen(layer: Any) -> FrozenLinear:
    return FrozenLinear(layer.base_layer.weight, layer.base_layer.bias, layer.scaling["default"])


def _can_join(layer: Any) -> bool:
    return (
        getattr(getattr(layer, "forward", None), "__func__", None) is lora_forward
        and not (layer.disable_adapters or layer.merged or has_hooks(layer))
        and _is_dense_without_dropout(layer)
    )


@contextmanager
def joined_projections(parent: nn.Module, inputs: Tensor, readers: Sequence[str], last: str) -> Iterator[None]:
    """Compute the LoRA layers among `readers` in one call, and cast the adapter of `last` in the same copy.

    Inside the context, those attributes of `parent` are functions that return the results, so any code can call them.
    """
    children: dict[str, Any] = parent._modules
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
    a, b, *last_adapter = stacked(groups, inputs.dtype)

    def precomputed(layer: nn.Module, outputs: Tensor, given: Tensor) -> Tensor:
        return outputs if given is inputs else layer(given)

    results = zip(names, layers, lora_linears(inputs, list(map(_frozen, layers)), a, b), strict=True)
    replacements: dict[str, Any] = {name: partial(precomputed, layer, outputs) for name, layer, outputs in results}
    if following:
        replacements[last] = lambda given: lora_linears(given, [_frozen(children[last])], *last_adapter)[0]
    vars(parent).update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            del vars(parent)[name]
