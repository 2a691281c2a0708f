"""The gated activation of a SwiGLU or GeGLU feed-forward layer, without saving the activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefit.kernels.dispatch import with_triton
from surefit.kernels.torch_compile import compilable


def gated_activation(gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
    """Return `silu(gate) * up`, or the same with the tanh form of GELU."""
    return _Gated.apply(gate, up, gelu)


def _activation(gate: Tensor, gelu: bool) -> Tensor:
    return functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)


@with_triton("swiglu")
@compilable
def _product(gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor]:
    return (_activation(gate, gelu).mul_(up),)


@with_triton("swiglu")
@compilable
def _gradients(d_outputs: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    if gelu:
        d_gate = torch.ops.aten.gelu_backward(d_outputs * up, gate, approximate="tanh")
    else:
        d_gate = torch.ops.aten.silu_backward(d_outputs * up, gate)
    return d_gate, _activation(gate, gelu).mul_(d_outputs)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        return _product(gate, up, gelu)[0]

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return *_gradients(d_outputs, gate, up, ctx.gelu), None
