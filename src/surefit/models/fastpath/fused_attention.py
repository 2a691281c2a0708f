"""The forward pass of Llama-shaped attention layers in a packed pass, with a fused rotation and joined projections."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surefit.kernels.binned_attention import repeat_heads
from surefit.kernels.matmul import compute_dtype
from surefit.kernels.packed_layout import Lengths, Pattern
from surefit.kernels.rotary import apply_rotary
from surefit.models.fastpath import layer_probe
from surefit.models.fastpath.fused_lora import joined_projections
from surefit.models.fastpath.packed_attention import PACKED, Packing, attend

PROJECTIONS = "q_proj", "k_proj", "v_proj"


def fused_attention_forward(layer: Any) -> Callable[..., Any] | None:
    """Return a forward pass for an attention layer with rotary embeddings, or None for any other layer.

    A layer that does more than `FusedAttention` can, such as clipping its queries, only has its projections joined.
    """
    children = layer._modules
    is_separate = all(name in children for name in PROJECTIONS)
    if not (is_separate or "qkv_proj" in children or "query_key_value" in children):
        return None
    arguments = layer_probe.argument_names(layer)
    if arguments[:1] != ["hidden_states"] or "position_embeddings" not in arguments:
        return None
    fused = _probe(layer) if layer_probe.KNOWN_ARGUMENTS.issuperset(arguments) else None
    return fused or (_joined_forward if is_separate else None)


def _joined_forward(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "packing" not in kwargs:
        return type(layer).forward(layer, hidden_states, *args, **kwargs)
    hidden = hidden_states.to(compute_dtype(hidden_states))
    with joined_projections(layer, hidden, PROJECTIONS, "o_proj"):
        return type(layer).forward(layer, hidden, *args, **kwargs)


@dataclass(frozen=True)
class FusedAttention:
    head_dim: int
    rotary_dim: int  # This many features of each head are rotated.
    output: str  # This is the name of the output projection.
    norm_axes: str = "tokens, heads, dim"  # Query and key norms get their input in this layout.
    pattern: Pattern | None = None  # The layer's own code asks for this scale, window and softcap.

    def __call__(self, layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        angles = kwargs.get("position_embeddings")
        is_packed = "packing" in kwargs and layer.config._attn_implementation == PACKED
        if args or not (is_packed and isinstance(angles, tuple) and angles[0].shape[2:] == (self.rotary_dim,)):
            return _joined_forward(layer, hidden_states, *args, **kwargs)
        return self.forward(layer, hidden_states, **kwargs)

    def forward(
        self, layer: Any, hidden: Tensor, position_embeddings: Any, attention_mask: Any = None, **kwargs: Any
    ) -> tuple[Tensor, None]:
        assert self.pattern
        hidden = hidden.to(compute_dtype(hidden))
        with joined_projections(layer, hidden, PROJECTIONS, self.output):
            query, key, value = self._project(layer, hidden)
            query, key = self._rotate(self._heads(layer, query, "q"), self._heads(layer, key, "k"), position_embeddings)
            kwargs |= {"scaling": self.pattern.scale, "sliding_window": self.pattern.window}
            dropout = getattr(layer, "attention_dropout", 0.0) if layer.training else 0.0
            kwargs |= {"softcap": self.pattern.softcap, "dropout": dropout}
            mixed, _ = attend(layer, query, key, self._heads(layer, value, "v"), attention_mask, **kwargs)
            return getattr(layer, self.output)(mixed.flatten(2).contiguous()), None

    def _project(self, layer: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        if "query_key_value" in layer._modules:  # Each head's query, key and value lie side by side.
            return layer.query_key_value(hidden).unflatten(2, (-1, 3 * self.head_dim)).chunk(3, 3)
        if "qkv_proj" in layer._modules:
            joint, queries = layer.qkv_proj(hidden), layer.config.num_attention_heads * self.head_dim
            return joint.split([queries, *[(joint.shape[2] - queries) // 2] * 2], 2)
        return tuple(getattr(layer, name)(hidden) for name in PROJECTIONS)

    def _heads(self, layer: Any, states: Tensor, letter: str) -> Tensor:
        """Split a projection into [batch, heads, tokens, dim], and apply its norm if the layer has one."""
        norm = layer._modules.get(f"{letter}_norm") or layer._modules.get(f"{letter}_layernorm")

        def normalize(states: Tensor, axes: str) -> Tensor:
            return norm(states) if norm and axes == self.norm_axes else states

        states = normalize(states, "tokens, features").view(*states.shape[:2], -1, self.head_dim)
        return normalize(normalize(states, "tokens, heads, dim").transpose(1, 2), "heads, tokens, dim")

    def _rotate(self, query: Tensor, key: Tensor, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        if (dim := self.rotary_dim) == self.head_dim:
            return apply_rotary(query, key, *angles)
        rotated = apply_rotary(query[..., :dim], key[..., :dim], *angles)
        return tuple(torch.cat([new, old[..., dim:]], -1) for new, old in zip(rotated, (query, key), strict=True))


def _probe(layer: Any) -> FusedAttention | None:
    """Return the variant of `FusedAttention` that computes what the layer does, if there is one."""
    head_dim = getattr(layer, "head_dim", None) or getattr(layer, "head_size", None)
    output = next((name for name in ("o_proj", "out_proj", "dense") if name in layer._modules), None)
    if not (head_dim and output and hasattr(layer, "config")):
        return None
    clone, inputs, patterns = layer_probe.stubbed(layer), layer_probe.probe_input(), list[Pattern]()
    clone.config = copy.deepcopy(layer.config)
    clone.config._attn_implementation = PACKED
    if isinstance(vars(layer).get("attention_dropout"), int | float):
        clone.attention_dropout = 0.25

    def mix(query: Tensor, key: Tensor, value: Tensor, _: Any, __: Any, pattern: Pattern, bias: Any) -> Tensor:
        assert bias is None
        patterns.append(pattern)
        return (query + 2 * repeat_heads(key, query.shape[1]) + 3 * repeat_heads(value, query.shape[1])).transpose(1, 2)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return replace(candidate, pattern=patterns[0]).forward(*args, **kwargs)  # The layer's own pass has run by now.

    tokens, rotary_dim = inputs.shape[1], getattr(layer, "rotary_ndims", head_dim)
    arguments = {
        "attention_mask": None,
        "position_embeddings": tuple(layer_probe.fixed_values("angles", 2, 1, tokens, rotary_dim)),
        "position_ids": torch.arange(1, tokens + 1)[None] << 24,  # Some layers scale queries only at late positions.
        "packing": Packing(Lengths((tokens,), inputs.device), attention=mix),
    }
    for norm_axes in ("tokens, heads, dim", "heads, tokens, dim", "tokens, features"):
        candidate = FusedAttention(head_dim, rotary_dim, output, norm_axes)
        if layer_probe.computes_same(clone, forward, inputs, **arguments) and len(set(patterns)) == 1:
            return replace(candidate, pattern=patterns[0])
    return None
