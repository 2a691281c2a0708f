"""Joins packed attention to `transformers`, through its attention and mask interfaces."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from surefit.kernels.attention import packed_attention
from surefit.kernels.layout import Lengths, Pattern

PACKED = "surefit_packed"


class CannotPack(Exception):
    """The model asks its attention for something that the packed kernel does not do."""


@dataclass(frozen=True)
class Packing:
    """Travels from the model's call to each attention layer, as the keyword `packing`."""

    inputs: Lengths
    targets: Lengths | None = None  # an encoder-decoder's
    encoder: frozenset[nn.Module] = frozenset()


@dataclass(frozen=True)
class Window:
    """Stands where a mask would: all that a layer's mask says beyond causality."""

    size: int


def _mask(local_size: int | None = None, **_: Any) -> Window | None:
    return Window(local_size) if local_size else None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | Tensor | None,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if packing is None:
        raise CannotPack("the model does not pass keywords on to its attention")
    if isinstance(attention_mask, Tensor) or options.get("s_aux") is not None:
        raise CannotPack("its attention has a mask of its own, or sinks")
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
    return packed_attention(query, key, value, queries, keys, pattern, options.get("position_bias")), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _mask)
