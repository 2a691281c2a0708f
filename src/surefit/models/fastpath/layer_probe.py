"""Tests whether a layer's own forward pass computes the same as a fused one, without reading any of its weights.

Both run on a copy of the layer whose children and weights are fixed stubs. So the answer is the same on every rank,
even while sharded loading has left NaN in place of the real weights.
"""

import copy
import inspect
import zlib
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surefit.kernels.dispatch import torch_only

WIDTH = 13  # It is prime, so a layer that splits its features into groups fails the probe.
MAGNITUDES = (1e-6, 1e-3, 1.0, 1e5)  # Each token has its own. Small ones reveal an epsilon, and large ones a clamp.
# A block or an attention layer that names any other argument may use it in a way that the probe does not exercise.
KNOWN_ARGUMENTS = {
    *("hidden_states", "attention_mask", "position_embeddings", "position_ids", "output_attentions"),
    *("cache", "past_key_values", "past_key_value", "layer_past", "use_cache", "cache_position"),
}


def argument_names(layer: nn.Module) -> list[str]:
    """Return the named arguments of the forward pass of the layer's class, without `self`."""
    parameters = list(inspect.signature(type(layer).forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def fixed_values(name: str, *shape: int) -> Tensor:
    """Return numbers between 0.5 and 1.5 that depend only on the name and the shape."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) + 0.5


def probe_input() -> Tensor:
    return (fixed_values("input", 1, len(MAGNITUDES), WIDTH) - 1) * torch.tensor(MAGNITUDES)[:, None]


def stubbed(layer: nn.Module, keep: Collection[str] = (), dtype: torch.dtype = torch.float32) -> Any:
    """Copy the layer in training mode, with no hooks and with fixed weights. Children not in `keep` become stubs."""
    clone: Any = copy.copy(layer)
    nn.Module.__init__(clone)
    vars(clone).pop("forward", None)
    clone.gradient_checkpointing = False
    for name, tensor in (layer._parameters | layer._buffers).items():
        setattr(clone, name, None if tensor is None else fixed_values(name, WIDTH).to(dtype))
    for name, child in layer._modules.items():
        stub = partial(_stub, name, getattr(child, "out_features", None))
        clone._modules[name] = None if child is None else stubbed(child) if name in keep else stub
    return clone


def _stub(name: str, width: int | None, inputs: Tensor) -> Tensor:
    """The result depends on the child's name and on the layout of its input, so a wrong order of calls shows."""
    outputs = inputs[..., torch.arange(1, 1 + (width or inputs.shape[-1])) % inputs.shape[-1]]
    return outputs.contiguous() * fixed_values(name, *outputs.shape)


def computes_same(clone: nn.Module, fused: Callable[..., Any], inputs: Tensor, **kwargs: Any) -> bool:
    """Run the `stubbed` layer's own forward pass and then `fused`, and compare their first results token by token."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch_only():
        random_state = torch.get_rng_state()
        try:
            expected, found = (forward(clone, inputs.clone(), **kwargs) for forward in (type(clone).forward, fused))
            if isinstance(expected, tuple) and isinstance(found, tuple):
                expected, found = expected[0], found[0]
            is_alike = (expected.shape, expected.dtype) == (found.shape, found.dtype)
        except Exception:  # noqa: BLE001 - a layer that cannot run on the stubs is of some other kind
            return False
        if not (is_alike and torch.equal(random_state, torch.get_rng_state())):  # Fused passes draw no random numbers.
            return False
    tolerance = 1e-5 if inputs.dtype == found.dtype == torch.float32 else 2e-2
    return bool(((found - expected).float().norm(dim=-1) <= tolerance * expected.float().norm(dim=-1)).all())
