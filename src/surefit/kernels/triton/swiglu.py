"""A gated activation in Triton. Each program handles a block of one token's columns."""

import triton
import triton.language as tl
from torch import Tensor

from surefit.kernels.triton import OPTIONS

BLOCK = 1024


@triton.jit
def _activation(x, GELU: tl.constexpr):
    """Return the activation and its derivative. SiLU and the tanh form of GELU are both x times a sigmoid."""
    if GELU:
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 * sqrt(2 / pi)
        slope = share + x * share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        share = tl.sigmoid(x)
        slope = share + x * share * (1 - share)
    return x * share, slope


@triton.jit
def _gate_forward(gate, up, outputs, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    active, _ = _activation(tl.load(gate + at, inside, 0.0).to(tl.float32), GELU)
    tl.store(outputs + at, active * tl.load(up + at, inside, 0.0).to(tl.float32), inside)


@triton.jit
def _gate_backward(d_outputs, gate, up, d_gate, d_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    active, slope = _activation(tl.load(gate + at, inside, 0.0).to(tl.float32), GELU)
    arriving = tl.load(d_outputs + at, inside, 0.0).to(tl.float32)
    tl.store(d_gate + at, arriving * slope * tl.load(up + at, inside, 0.0).to(tl.float32), inside)
    tl.store(d_up + at, arriving * active, inside)


def _grid(gate: Tensor) -> tuple[int, int]:
    return gate.numel() // gate.shape[-1], triton.cdiv(gate.shape[-1], BLOCK)


def product(gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor]:
    outputs = gate.new_empty(gate.shape)
    _gate_forward[_grid(gate)](gate.contiguous(), up.contiguous(), outputs, gate.shape[-1], BLOCK, gelu, **OPTIONS)
    return (outputs,)


def gradients(d_outputs: Tensor, gate: Tensor, up: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    results = gate.new_empty(gate.shape), up.new_empty(up.shape)
    given = d_outputs.contiguous(), gate.contiguous(), up.contiguous()
    _gate_backward[_grid(gate)](*given, *results, gate.shape[-1], BLOCK, gelu, **OPTIONS)
    return results
