"""Connects packed attention to `transformers`, through its attention and mask interfaces."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from surefit.kernels.attention import packed_attention
from surefit.kernels.packed_layout import Lengths, Pattern

PACKED = "surefit_packed"


class CannotPack(Exception):
    """The model asks its attention for something that the packed kernel does not do."""


@dataclass(frozen=True)
class Packing:
    """This describes a packed row. The model passes it on to each attention layer as the keyword `packing`."""

    inputs: Lengths
    targets: Lengths | None = None  # Only an encoder-decoder has these.
    encoder: frozenset[nn.Module] = frozenset()
    attention: Callable[..., Tensor] | None = None  # In sampling, a cache replaces `packed_attention` with this.


@dataclass(frozen=True)
class Window:
    """This replaces a layer's attention mask, of which packed attention needs only the sliding window."""

    size: int


def _mask(local_size: int | None = None, **_: Any) -> Window | None:
    return Window(local_size) if local_size else None


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | Tensor | None,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if packing is None:
        raise CannotPack("it does not pass keyword arguments on to its attention layers")
    if isinstance(attention_mask, Tensor) or options.get("s_aux") is not None:
        raise CannotPack("its attention builds its own mask, or has attention sinks")
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    window = attention_mask.size if attention_mask else options.get("sliding_window")
    if window and not causal:
        raise CannotPack("its attention has a two-sided window")
    if packing.inputs.shared and not causal:
        raise CannotPack("its tokens see later ones")
    queries = keys = packing.inputs
    if packing.targets and module not in packing.encoder:
        queries, keys = packing.targets, packing.targets if causal else packing.inputs
    pattern = Pattern(causal, options.get("scaling"), window, options.get("dropout") or 0.0, options.get("softcap"))
    bias = options.get("position_bias")
    if bias is not None and not bias.numel():
        bias = None
    if bias is not None and any(queries.shared):
        raise CannotPack("its attention has a position bias")
    return (packing.attention or packed_attention)(query, key, value, queries, keys, pattern, bias), None


def bound_position_bias(network: nn.Module) -> bool:
    """Give T5's kind of attention a bias for the longest sequence, where it would make one for the whole packed row.

    Return False if some layer makes such a bias and cannot be given one.
    """
    layers = [layer for layer in network.modules() if hasattr(layer, "has_relative_attention_bias")]
    if not all("position_bias" in inspect.signature(layer.forward).parameters for layer in layers):
        return False
    for layer in layers:
        layer.register_forward_pre_hook(_with_position_bias, with_kwargs=True)
    return True


def _with_position_bias(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The first layer of a stack passes its bias on to the rest. An empty bias means zeros."""
    packing = kwargs.get("packing")
    if packing is None or kwargs.get("position_bias") is not None:
        return None
    max_span = (packing.inputs if layer in packing.encoder else packing.targets or packing.inputs).max_span
    if layer.has_relative_attention_bias:
        return args, kwargs | {"position_bias": layer.compute_bias(max_span, max_span).contiguous()}
    return args, kwargs | {"position_bias": args[0].new_empty(0)}


AttentionInterface.register(PACKED, attend)
AttentionMaskInterface.register(PACKED, _mask)
