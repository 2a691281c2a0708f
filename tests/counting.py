"""A fake CUDA device that counts kernels, notes each wait of the host, and refuses tensors that were left on the CPU.

Its tensors say that they are on `cuda:0`, so the code takes its CUDA branches, but their values are real and the CPU
computes them. torch's `FakeTensor` cannot do this job: a build without CUDA aborts when one needs a gradient. The meta
device has no autocast, and no values for a sampler to read. Nothing in `torch.cuda` is faked.

    run = trainer_of(...)
    with FakeGpu() as gpu:
        run = gpu.moved(run)  # or gpu.move(module), gpu.hardware("bf16"), torch.ones(3, device=CUDA)
        with gpu.counted() as count:
            run.objective.step(examples, 0.1)
    count.total, count.operations, count.waits
"""

import copy
import sys
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from surefit.distributed.engine import Engine
from surefit.kernels import attention
from surefit.models.hardware import Hardware

CUDA = torch.device("cuda", 0)
ANSWERS = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
# The CPU makes these out of several operators, and CUDA has one kernel each way.
FUSED_ON_CUDA = {
    functional.scaled_dot_product_attention,
    functional.rms_norm,
    torch.rms_norm,
    functional.dropout,
}
NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "promote_types"}
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@dataclass
class Count:
    operations: Counter = field(default_factory=Counter)  # on the device, by name; views and allocations are not
    waits: list = field(default_factory=list)  # what made the host wait for the device, and where

    @property
    def total(self):
        return self.operations.total()


class FakeHardware(Hardware):
    @contextmanager
    def autocast(self):
        """`torch.autocast` turns itself off where there is no driver. The casts follow the CPU's list of operators."""
        with torch.autocast("cuda", self.dtype, enabled=False):
            torch.set_autocast_enabled("cuda", self.precision != "fp32")
            yield


class FakeGpu(ExitStack):
    """Without `flash` it is a card older than Ampere, such as a T4."""

    def __init__(self, flash=True):
        super().__init__()
        self.flash = flash
        self.count = Count()
        # By name, what computes a custom operator that the CPU lacks.
        self.stand_ins = {"_varlen_attn": _varlen_forward, "_varlen_attn_backward": _varlen_backward}
        self.in_gpu_call = True  # where a tensor that is made from nothing belongs; autograd's own are on the device
        self.is_quiet = False

    def __enter__(self):
        super().__enter__()
        patch = self.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(attention, "has_flash_kernel", lambda device: self.flash and device.type == "cuda")
        self.enter_context(_Calls(self))
        self.enter_context(_Operators(self))
        return self

    @contextmanager
    def counted(self):
        self.count = Count()
        try:
            yield self.count
        finally:
            self.count = Count()

    @contextmanager
    def kernel(self, name):
        """Counts one launch. Inside, as Triton's interpreter needs, tensors are the CPU's and nothing is counted."""
        self.count.operations[name] += 1
        with self.on_the_host():
            yield

    @contextmanager
    def on_the_host(self):
        """For what has to ask the real machine, such as building a trainer."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield

    def hardware(self, precision):
        return FakeHardware(CUDA, precision)

    def move(self, module):
        """In place. One of our models is also told of its new hardware."""
        for tensor in [*module.parameters(), *module.buffers()]:
            _mark(tensor, "gpu")
        if hasattr(module, "hardware"):
            module.hardware = self.hardware(module.hardware.precision)
        return module

    def moved(self, run):
        """Returns a trainer that was built on the CPU, with its model on the device and its objective made anew."""
        moved, model = copy.copy(run), self.move(run.model)
        moved.engine = Engine(run.config, model.hardware, run.world, run.reporter)
        moved.engine.recovery = run.engine.recovery
        moved.objective = type(run.objective)(run.config, model, moved.engine)
        return moved

    def wait(self, cause):
        frames = (each for each in reversed(traceback.extract_stack()) if each.filename != __file__)
        frame = next(each for each in frames if "torch" not in Path(each.filename).parts)
        self.count.waits.append(f"{cause} at {Path(frame.filename).name}:{frame.lineno}")


class BitsAndBytesCalls(TorchDispatchMode):
    """Notes the tensors that reach bitsandbytes' kernels."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if function.namespace == "bitsandbytes":
            self.tensors.append([each for each in args if isinstance(each, torch.Tensor)])
        return function(*args, **kwargs or {})

    @property
    def sizes(self):
        return [tensors[0].numel() for tensors in self.tensors]


def _mark(tensor, place):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().place = place
    return tensor


def _place(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "place", "host")


def _tensors(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(*value)


class _Calls(TorchFunctionMode):
    """Sees calls from Python, where a device is named or asked for."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            # Recomputation compares devices, and notes the first from inside a call, where this mode is off.
            is_faked = func.__self__ in ANSWERS and sys._getframe(1).f_code.co_name != "_default_meta_extractor"
            return ANSWERS[func.__self__] if is_faked and _place(args[0]) == "gpu" else func(*args)
        if func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            return self._backward(func, *args, **kwargs)
        if func is Tensor.pin_memory:
            with self.gpu.on_the_host():
                return _mark(args[0].clone(), "pinned")
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            return self._to(args[0], *([] if func is Tensor.to else [name]), *args[1:], **kwargs)
        on_gpu = any(_place(tensor) == "gpu" for tensor in _tensors(*args, *kwargs.values()))
        if on_gpu and func in (Tensor.numpy, Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if on_gpu and func is Tensor.tolist:
            self.gpu.wait("tolist")
            with self.gpu.on_the_host():
                return func(*args)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and not isinstance(args[-1], Tensor):
            with self.gpu.on_the_host():
                made = func(*args, **kwargs)
            return self._to(made, CUDA) if on_gpu else made
        with self._running(on_gpu):
            if on_gpu and func in FUSED_ON_CUDA:
                return self._fused(func, args, kwargs)
            result = func(*args, **kwargs)
        if "device" in kwargs and name.endswith("_like"):
            _mark(result, "gpu" if on_gpu else "host")
        return result

    @contextmanager
    def _running(self, on_gpu):
        before = self.gpu.in_gpu_call, torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        self.gpu.in_gpu_call = on_gpu
        if on_gpu:
            torch.set_autocast_enabled("cpu", torch.is_autocast_enabled("cuda"))
            torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
        try:
            yield
        finally:
            self.gpu.in_gpu_call = before[0]
            torch.set_autocast_enabled("cpu", before[1])
            torch.set_autocast_dtype("cpu", before[2])

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        source = _place(tensor)
        to_gpu = source == "gpu" if device is None else device.type == "cuda"
        if other := [each for each in args if isinstance(each, Tensor)]:
            to_gpu = _place(other[0]) == "gpu"
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        if to_gpu == (source == "gpu"):
            return tensor.to(**options, copy=copy)
        if not non_blocking or source == "host":
            self.gpu.wait("a blocking or unpinned copy to the device" if to_gpu else "a copy to the host")
        self.gpu.count.operations["transfer"] += 1
        with self.gpu.on_the_host():
            return _mark(tensor.to(**options, copy=True), "gpu" if to_gpu else "host")

    def _fused(self, func, args, kwargs):
        given = list(_tensors(*args, *kwargs.values()))
        self.gpu.is_quiet = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.gpu.is_quiet = False
        if result is args[0]:  # dropout at a rate of 0
            return result
        self.gpu.count.operations[func.__name__] += 1
        if result.grad_fn:
            result.grad_fn.register_prehook(lambda _: self.gpu.count.operations.update([f"{func.__name__}_backward"]))
        nodes, seen = [result.grad_fn], {None, *(tensor.grad_fn for tensor in given)}
        while nodes:
            if (node := nodes.pop()) not in seen and not hasattr(node, "variable"):
                seen.add(node)
                node.register_prehook(lambda _: setattr(self.gpu, "is_quiet", True))
                node.register_hook(lambda *_: setattr(self.gpu, "is_quiet", False))
                nodes += [earlier for earlier, _ in node.next_functions]
        return result

    def _backward(self, func, outputs, *args, **options):
        """torch leaves a mode while it handles a call, and a backward pass that is written in Python needs this one."""
        wants = func is torch.autograd.grad
        outputs, inputs = tuple(_tensors(outputs)), tuple(_tensors(args[0] if wants else options.get("inputs")))
        given = [options.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")]
        with self._running(True):
            seeds = tuple(_tensors(given)) or tuple(map(torch.ones_like, outputs))
        with self:
            return torch.autograd.graph._engine_run_backward(
                outputs,
                seeds,
                bool(options.get("retain_graph")),
                False,
                inputs,
                allow_unreachable=not wants or bool(options.get("allow_unused")),
                accumulate_grad=not wants,
            )


class _Operators(TorchDispatchMode):
    """Sees each operator that would be a kernel, those of the backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, func.overloadpacket.__name__, args, kwargs or {})

    def _run(self, func, name, args, kwargs):
        gpu, given = self.gpu, list(_tensors(*args, *kwargs.values()))
        left = [tensor for tensor in given if _place(tensor) != "gpu"]
        if func.is_view or func.namespace == "profiler" or (len(left) == len(given) if given else not gpu.in_gpu_call):
            return func(*args, **kwargs)
        if name == "copy_" and left:
            is_number = not args[1].dim() and _place(args[1]) != "gpu"  # which becomes an argument of `fill_`
            if not (is_number or (any(args[2:]) and _place(left[0]) == "pinned")):
                gpu.wait("a blocking or unpinned copy_")
            gpu.count.operations["transfer"] += 1
            return func(*args, **kwargs)
        if name in INDEXING and _place(args[0]) == "gpu":
            indices = list(_tensors(args[1]))
            fills = name != "index" and args[2].numel() == 1 and len(indices) == 1
            if any(_place(index) != "gpu" for index in indices):
                gpu.wait("an index from the host")
            elif any(index.dtype == torch.bool for index in indices) and not fills:
                gpu.wait("a mask as an index")
            left = [tensor for tensor in left if not any(tensor is index for index in indices)]
        elif READS_VALUES & set(func.tags) and kwargs.get("output_size") is None:
            gpu.wait(name)
        written = [args[0]] if name.endswith("_") and args and isinstance(args[0], Tensor) else []
        if any(tensor.dim() or any(tensor is each for each in written) for tensor in left):
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda:0 and cpu")
        if not (gpu.is_quiet or name in NO_KERNEL or torch.Tag.inplace_view in func.tags):
            gpu.count.operations[name] += 1
        result = gpu.stand_ins.get(name, func)(*args, **kwargs)
        for tensor in _tensors(result):
            _mark(tensor, "gpu")
        return result


def _varlen_weights(query, key, query_bounds, key_bounds, is_causal, scale, window):
    """As FlashAttention 2 defines them: a sequence's last query is level with its last key. [heads, queries, keys]"""
    assert query.dtype == key.dtype != torch.float32 and query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    left, right = (-1, 0) if is_causal else window or (-1, -1)
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (top, bottom), (first, end) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        ahead = torch.arange(first - end, 0) - torch.arange(top - bottom, 0)[:, None]
        visible[top:bottom, first:end] = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    scores = _by_head(query, query) @ _by_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def _by_head(tensor, query):
    return tensor.float().transpose(0, 1).repeat_interleave(query.shape[1] // tensor.shape[1], 0)


def _varlen_forward(
    query, key, value, queries, keys, most_queries, most_keys, causal=False, scale=None, window=None, *_
):
    assert most_queries >= queries.diff().max() and most_keys >= keys.diff().max()
    weights = _varlen_weights(query, key, queries, keys, causal, scale, window)
    output = (weights @ _by_head(value, query)).transpose(0, 1).to(query.dtype).contiguous()
    return output, torch.empty(weights.shape[:2]), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(
    d_output,
    query,
    key,
    value,
    output,
    lse,
    queries,
    keys,
    most_queries,
    most_keys,
    causal,
    seed,
    scale=None,
    window=None,
):
    weights, d_output = _varlen_weights(query, key, queries, keys, causal, scale, window), _by_head(d_output, query)
    d_scores = torch._softmax_backward_data(d_output @ _by_head(value, query).mT, weights, -1, weights.dtype)
    d_scores *= scale or query.shape[-1] ** -0.5
    found = d_scores @ _by_head(key, query), d_scores.mT @ _by_head(query, query), weights.mT @ d_output
    return tuple(
        grad.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1).to(like.dtype).contiguous()
        for grad, like in zip(found, (query, key, value), strict=True)
    )
