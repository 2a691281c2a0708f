"""The gated activation of a SwiGLU feed-forward layer, without saving the activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefit.kernels.compiling import compilable


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Equals `silu(gate) * up`."""
    return _SwiGlu.apply(gate, up)


@compilable
def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate).mul_(up)


@compilable
def _gradients(d_outputs: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(d_outputs * up, gate), functional.silu(gate).mul_(d_outputs)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, Tensor]:
        return _gradients(d_outputs, *ctx.saved_tensors)
