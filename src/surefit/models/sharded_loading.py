"""Loads a model with its blocks' matrices spread over the ranks, so that no rank ever holds them all.

`transformers` does the loading, with its renaming, fusing and quantizing. As each matrix arrives, a rank keeps its
slice and leaves a stand-in of the same shape. A sharding engine then takes the model over, a block at a time.
"""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

from surefit.core.liveness import liveness
from surefit.core.world import ALONE, World, equal_part
from surefit.models.blocks import blocks_of, outside_blocks
from surefit.models.host_memory import return_free_memory

BYTES_BETWEEN_UNMAPPING = 1 << 24


class ShardedLoader:
    """Every rank makes the same calls. Where nothing was scattered, they do nothing."""

    def __init__(self, world: World = ALONE, enabled: bool = False, on_host: bool = False) -> None:
        self.enabled = enabled
        self._world = world
        self._on_host = on_host
        self._slices: dict[Tensor, Tensor] = {}

    @contextmanager
    def loading(self, vocabulary: int) -> Iterator[None]:
        others, read = set(_mappings()), 0

        def take(layer: nn.Module, _: str, parameter: nn.Parameter | None) -> None:
            nonlocal read
            if parameter is None or parameter.is_meta or parameter in self._slices or parameter.ndim < 2:
                return
            if not getattr(parameter, "_is_hf_initialized", False):
                return  # it is not from the files, and has yet to get its first values
            # transformers compares the values of embeddings, to decide whether to tie them.
            if vocabulary not in parameter.shape and not isinstance(layer, nn.Embedding):
                self._cut(parameter)
                read += parameter.nbytes
            if read > BYTES_BETWEEN_UNMAPPING:
                read = 0
                _unmap_weight_files(others)

        with ExitStack() as stack:
            if self.enabled:
                stack.enter_context(register_module_parameter_registration_hook(take))
                stack.enter_context(_one_tensor_at_a_time())
                stack.enter_context(_NoRoomReserved())
            yield

    def loaded(self, network: nn.Module) -> None:
        self.release(outside_blocks(network))
        kept = set(network.parameters())
        self._slices = {parameter: own for parameter, own in self._slices.items() if parameter in kept}

    def held(self, parameter: Tensor) -> tuple[int, Tensor]:
        """Where this rank's part of the flattened parameter starts, and its values."""
        if parameter not in self._slices:
            return 0, parameter.detach().reshape(-1)
        start, stop = equal_part(parameter.numel(), self._world.size, self._world.rank)
        return start, self._slices[parameter][: stop - start]

    def release(self, parameters: Iterable[Tensor]) -> None:
        """Makes them whole for good."""
        for parameter in parameters:
            if parameter in self._slices:
                parameter.data = self._joined(parameter)
                del self._slices[parameter]

    @contextmanager
    def whole(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        stand_ins = {parameter: parameter.data for parameter in parameters if parameter in self._slices}
        for parameter in stand_ins:
            parameter.data = self._joined(parameter)
        try:
            yield
        finally:
            for parameter, stand_in in stand_ins.items():
                parameter.data = stand_in

    @contextmanager
    def runnable(self, network: nn.Module) -> Iterator[None]:
        """For forward passes without gradients: each block is whole while it runs."""
        with ExitStack() as hooks, ExitStack() as current:

            def before(block: nn.Module, _: Any) -> None:
                current.close()
                # Gathered matrices leave holes in the heap that the next ones cannot use. Left resident, those of
                # the start-up checks alone come to a quarter to a half of the model, by chance.
                return_free_memory()
                current.enter_context(self.whole(block.parameters()))

            for block in blocks_of(network) if self._slices else ():
                hooks.enter_context(block.register_forward_pre_hook(before))
            yield

    @contextmanager
    def adaptable(self, network: nn.Module) -> Iterator[None]:
        """For adapters that start from a weight's values: a layer is whole while `peft` wraps it."""
        inside = {layer for block in blocks_of(network) for layer in block.modules()}
        with ExitStack() as current:

            def wrapped(_: nn.Module, __: str, layer: nn.Module | None) -> None:
                if layer is not None and layer in inside:
                    current.close()
                    current.enter_context(self.whole(layer.parameters()))

            with register_module_module_registration_hook(wrapped):
                yield

    def _cut(self, parameter: Tensor) -> None:
        flat = parameter.detach().reshape(-1)
        _, size = equal_part(len(flat), self._world.size, 0)
        own = flat[slice(*equal_part(len(flat), self._world.size, self._world.rank))]
        self._slices[parameter] = flat.new_zeros(size, device="cpu" if self._on_host else flat.device)
        self._slices[parameter][: len(own)] = own
        # One value stands for all. It is NaN, so that a use of it cannot pass unseen.
        parameter.data = flat.new_full((), torch.nan if flat.is_floating_point() else 0).expand(parameter.shape)

    def _joined(self, parameter: Tensor) -> Tensor:
        own = self._slices[parameter].to(parameter.device)
        joined = own.new_empty(self._world.size, len(own))
        dist.all_gather(list(joined), own)
        liveness.tick()
        return joined.view(-1)[: parameter.numel()].view(parameter.shape).to(parameter.dtype)


class _NoRoomReserved(TorchFunctionMode):
    """transformers 5.17 to 5.27 first takes room on the GPU for the whole model, and has no switch for it.

    The slices would be cut from that one allocation and pin it, leaving nothing for the engine's own streams.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty and sys._getframe(1).f_code.co_name == "caching_allocator_warmup":
            return torch.empty(0)
        return function(*args, **kwargs or {})


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Otherwise the loader's threads read far ahead of what it has handed over."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    earlier = os.environ.get(name, "0")
    os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ[name] = earlier


def _mappings() -> list[str]:
    return Path("/proc/self/maps").read_text(errors="replace").splitlines() if sys.platform == "linux" else []


def _unmap_weight_files(others: set[str]) -> None:
    """The loader keeps its files mapped, so every page that it has read would stay resident until it is done.

    `others` were mapped before this load, and may hold changes, which dropping their pages would undo.
    """
    for line in _mappings():
        if line not in others and (line.endswith(".safetensors") or "/blobs/" in line):  # the Hub's cache has blobs
            start, end = (int(address, 16) for address in line.partition(" ")[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
