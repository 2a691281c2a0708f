"""Runs Triton kernels without a GPU, by changing what a launch does. Call the code that launches them, on CPU tensors.

TRITON_INTERPRET would do for the first, but only if set before anything imports Triton, and then for the whole process.
"""

from contextlib import contextmanager
from functools import cache

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime import interpreter  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

from surefit.kernels.dispatch import triton_kernels  # noqa: E402

CAPABILITIES = [80, 90]
_interpreted = cache(interpreter.InterpretedFunction)


@contextmanager
def switched_on(device):
    """Tensors on that kind of device go to the Triton kernels, and none of those may fall back to torch."""
    triton_kernels.reset()
    triton_kernels.device = device
    try:
        yield
        assert not triton_kernels.failures
    finally:
        triton_kernels.reset()


@contextmanager
def only_counted(gpu):
    """On a `counting.FakeGpu`, a launch is one operation and computes nothing."""

    def launch(kernel, *args, **options):
        assert all(each.is_cuda for each in args if isinstance(each, torch.Tensor))
        gpu.count.operations[kernel.__name__] += 1

    with pytest.MonkeyPatch.context() as patch, switched_on("cuda"):
        patch.setattr(JITFunction, "run", launch)
        yield


@contextmanager
def interpreted():
    """A launch runs in Triton's interpreter, which is wrong in bf16. Yields the names of the kernels launched."""
    names = []

    def launch(kernel, *args, **options):
        names.append(kernel.__name__)
        return _interpreted(kernel.fn).run(*args, **options)

    def call(function, *args, **options):
        scope = interpreter._patch_lang(function.fn)
        try:
            return _interpreted(function.fn).rewrite()(*args, **options)
        finally:
            scope.restore()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", launch)
        patch.setattr(JITFunction, "__call__", call)
        yield names


@contextmanager
def compiled(capability):
    """A launch compiles for that GPU and runs nothing. Yields a dict with one kernel for each compilation it needed."""
    target, kernels = GPUTarget("cuda", capability, 32), {}
    backend = make_backend(target)

    def launch(kernel, *args, grid, warmup, **options):
        bound, special, rest = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **options
        )
        if (key := (kernel.__name__, str(special), str(rest))) not in kernels:
            parsed, *source = kernel._pack_args(backend, options, bound, special, rest)
            kernels[key] = triton.compile(ASTSource(kernel, *source), target, vars(parsed))
            assert kernels[key].asm["cubin"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", launch)
        yield kernels
