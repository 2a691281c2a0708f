"""A copy of the policy for sampling. It lies outside any engine, and takes the policy's weights once a step."""

import copy
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from surefit.core.diagnoses import describe
from surefit.kernels.lora_merge import merged
from surefit.models.blocks import blocks_of
from surefit.models.language_model import LanguageModel
from surefit.models.submodules import quantized_layers

MATRIX_LAYERS = (nn.Linear, Conv1D)


def mergeable_layers(network: nn.Module) -> list[Any]:
    """Return the LoRA layers that can be merged. A quantized weight is far too coarse to hold an update."""
    layers: list[Any] = list(network.modules())
    return [
        layer
        for layer in layers
        if type(layer) is lora.Linear
        and type(layer.base_layer) in MATRIX_LAYERS
        and not layer.lora_variant
        and layer.lora_B["default"].bias is None
    ]


class InferenceCopy:
    """Make this before an engine hooks the policy. It holds no weights between steps, and never changes any."""

    def __init__(self, policy: LanguageModel) -> None:
        self._quantized = quantized_layers(policy)
        scales = [vars(layer).get(name) for layer in self._quantized for name in ("state", "quant_state")]
        copies: dict[int, Any] = {id(shared): shared for shared in [*policy.buffers(), *scales]}
        copies |= dict.fromkeys(map(id, policy.parameters()))
        self.model: LanguageModel = copy.deepcopy(policy, copies).eval()
        self._copies: dict[nn.Module, Any] = {layer: copies[id(layer)] for layer in policy.modules()}
        self._adapted = {layer.base_layer: layer for layer in mergeable_layers(policy)}
        self._blocks = blocks_of(policy)

    def borrow(self, merges: bool) -> str | None:
        """Take an unsharded policy's weights, and return any error. Only merged or cast weights use memory."""
        return self._take_weights(self._copies, merges, lambda weight: weight)

    def gather(self, merges: bool, forward: Callable[[], object]) -> str | None:
        """Copy a sharded policy's weights, each block's while `forward` has it gathered, and return any error.

        The forward pass goes on after an error, since the other ranks are in it too.
        """
        inside = {layer for block in self._blocks for layer in block.modules()}
        failure = self._take_weights([layer for layer in self._copies if layer not in inside], merges, _detached_copy)

        def take(block: nn.Module, _: Any) -> None:
            nonlocal failure
            failure = failure or self._take_weights(block.modules(), merges, _detached_copy)

        with ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_pre_hook(take))
            forward()
        return failure

    def release(self) -> None:
        for clone in self._copies.values():
            clone._parameters.update(dict.fromkeys(clone._parameters))

    @torch.no_grad()
    def _take_weights(self, layers: Iterable[nn.Module], merges: bool, keep: Callable[[Tensor], Tensor]) -> str | None:
        tied: dict[Tensor | None, Tensor] = {}
        try:
            for layer in layers:
                clone = self._copies[layer]
                clone._buffers.update(layer._buffers)
                for name, weight in layer._parameters.items():
                    new = (
                        self._merged_or_cast(layer, weight, merges) if name == "weight" and weight is not None else None
                    )
                    if new is None and weight is not None and weight not in tied:
                        tied[weight] = keep(weight)
                    clone._parameters[name] = tied.get(weight) if new is None else nn.Parameter(new, False)
                if layer in self._adapted:
                    self._copies[self._adapted[layer]].merged_adapters = ["default"] * merges
            for layer in self._quantized:  # An engine that shards 4-bit weights gives them a forward pass of its own.
                if isinstance(forward := vars(layer).get("forward"), MethodType):
                    clone = self._copies[layer]
                    clone.forward, clone.quant_state = MethodType(forward.__func__, clone), layer.quant_state
        except Exception as error:  # noqa: BLE001 - the caller reports it, and samples from the policy itself
            self.release()
            return describe(error)
        return None

    def _merged_or_cast(self, layer: nn.Module, weight: Tensor, merges: bool) -> Tensor | None:
        """Return the matrix merged with its update, or cast as autocast would. Return None if it needs neither."""
        if merges and (adapter := self._adapted.get(layer)):
            a, b = adapter.lora_A["default"].weight, adapter.lora_B["default"].weight
            return merged(weight, *((a.T, b.T) if type(layer) is Conv1D else (b, a)), adapter.scaling["default"])
        dtype = self.model.hardware.dtype
        is_cast = type(layer) in MATRIX_LAYERS and weight.requires_grad and weight.dtype != dtype
        return weight.to(dtype) if is_cast else None


def _detached_copy(weight: Tensor) -> Tensor:
    return nn.Parameter(weight.detach().clone(), requires_grad=False)
