"""CUDA graphs: the kernels of a pass are recorded once, and then launched as one."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from surefit.core.diagnoses import describe

Pass = Callable[[], Tensor]


class CudaGraphs:
    """After one capture has failed, no more are tried, and every pass runs without a graph."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._is_checked = False

    def replayable(self, function: Pass) -> Pass:
        """Return a function that replays `function`. Each replay overwrites the result of the last.

        `function` must be safe to repeat, and must read whatever changes between calls from tensors at fixed addresses.
        """
        if self.failure:
            return function
        try:
            return self._capture(function)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - the caller reports `failure`
            self.failure = describe(error)
            return function

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """All captures share one stream, since cuBLAS keeps a workspace for each stream that it has seen."""
        return torch.cuda.Stream()

    def _capture(self, function: Pass) -> Pass:
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                function()  # Whatever is compiled or allocated on first use cannot be in a graph.
                if not self._is_checked:
                    _require_no_waits(function)
                    self._is_checked = True
                # A graph has a pool of its own, and during a capture the allocator cannot give up what it has cached.
                torch.cuda.empty_cache()
                graph, result = _record(function)
        finally:
            torch.cuda.synchronize()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _require_no_waits(function: Pass) -> None:
    """Raise an ordinary error if `function` waits for the device, which would break a capture halfway."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _record(function: Pass) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph = torch.cuda.CUDAGraph()
    try:
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog calls CUDA from its own thread.
        try:
            return graph, function()
        finally:
            graph.capture_end()
    except RuntimeError:
        # A broken capture can leave the random generator marked as capturing, until another capture ends.
        with suppress(RuntimeError):
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device="cuda")
            empty.capture_end()
        raise
