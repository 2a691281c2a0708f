"""The policy's layers a second time, outside any engine, with weights that are taken once a step for sampling."""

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
from surefit.models.parts import quantized_layers

MATRIX_LAYERS = (nn.Linear, Conv1D)


def mergeable_layers(network: nn.Module) -> list[Any]:
    """A quantized weight has steps far too coarse to hold an update."""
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
    """It is made before an engine hooks the policy, holds no weights between steps, and never writes any."""

    def __init__(self, policy: LanguageModel) -> None:
        self._quantized = quantized_layers(policy)
        scales = [vars(layer).get(name) for layer in self._quantized for name in ("state", "quant_state")]
        copies: dict[int, Any] = {id(shared): shared for shared in [*policy.buffers(), *scales]}
        copies |= dict.fromkeys(map(id, policy.parameters()))
        self.model: LanguageModel = copy.deepcopy(policy, copies).eval()
        self._twins: dict[nn.Module, Any] = {layer: copies[id(layer)] for layer in policy.modules()}
        self._adapted = {layer.base_layer: layer for layer in mergeable_layers(policy)}
        self._blocks = blocks_of(policy)

    def borrow(self, merges: bool) -> str | None:
        """From a policy whose weights are whole. Only what is merged or cast takes memory. Return why it failed."""
        return self._take(self._twins, merges, lambda weight: weight)

    def gather(self, merges: bool, forward: Callable[[], object]) -> str | None:
        """From a sharded policy, inside its engine: each block is copied while `forward` has it gathered.

        Return why it failed. The pass goes on regardless, since the other ranks are in it too.
        """
        inside = {layer for block in self._blocks for layer in block.modules()}
        failure = self._take([layer for layer in self._twins if layer not in inside], merges, _copied)

        def take(block: nn.Module, _: Any) -> None:
            nonlocal failure
            failure = failure or self._take(block.modules(), merges, _copied)

        with ExitStack() as hooks:
            for block in self._blocks:
                hooks.enter_context(block.register_forward_pre_hook(take))
            forward()
        return failure

    def release(self) -> None:
        for twin in self._twins.values():
            twin._parameters.update(dict.fromkeys(twin._parameters))

    @torch.no_grad()
    def _take(self, layers: Iterable[nn.Module], merges: bool, kept: Callable[[Tensor], Tensor]) -> str | None:
        tied: dict[Tensor | None, Tensor] = {}
        try:
            for layer in layers:
                twin = self._twins[layer]
                twin._buffers.update(layer._buffers)
                for name, weight in layer._parameters.items():
                    made = self._prepared(layer, weight, merges) if name == "weight" and weight is not None else None
                    if made is None and weight is not None and weight not in tied:
                        tied[weight] = kept(weight)
                    twin._parameters[name] = tied.get(weight) if made is None else nn.Parameter(made, False)
                if layer in self._adapted:
                    self._twins[self._adapted[layer]].merged_adapters = ["default"] * merges
            for layer in self._quantized:  # an engine that shards 4-bit weights gives them a forward pass of its own
                if isinstance(forward := vars(layer).get("forward"), MethodType):
                    twin = self._twins[layer]
                    twin.forward, twin.quant_state = MethodType(forward.__func__, twin), layer.quant_state
        except Exception as error:  # noqa: BLE001 - whoever asked reports it, and samples from the policy itself
            self.release()
            return describe(error)
        return None

    def _prepared(self, layer: nn.Module, weight: Tensor, merges: bool) -> Tensor | None:
        """The matrix with its update, or cast as autocast would for each product; None if it serves as it is."""
        if merges and (adapter := self._adapted.get(layer)):
            a, b = adapter.lora_A["default"].weight, adapter.lora_B["default"].weight
            return merged(weight, *((a.T, b.T) if type(layer) is Conv1D else (b, a)), adapter.scaling["default"])
        dtype = self.model.hardware.dtype
        is_cast = type(layer) in MATRIX_LAYERS and weight.requires_grad and weight.dtype != dtype
        return weight.to(dtype) if is_cast else None


def _copied(weight: Tensor) -> Tensor:
    return nn.Parameter(weight.detach().clone(), requires_grad=False)
