"""RMS normalization of a residual sum in Triton. Each program handles one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from surefit.kernels.triton import OPTIONS

ROWS_SUMMED = 16  # One program sums this many rows into its share of the weight's gradient.


@triton.jit
def _norm_forward(inputs, update, weight, total, outputs, rstd, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * WIDTH + columns, columns < WIDTH
    x = tl.load(inputs + at, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (x + tl.load(update + at, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        x = rounded.to(tl.float32)
    factor = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    tl.store(rstd + row, factor)
    tl.store(outputs + at, x * factor * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    d_outputs,
    d_total,
    total,
    weight,
    rstd,
    d_inputs,
    d_weights,
    rows,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    d_gain = tl.zeros((BLOCK,), tl.float32)
    for step in range(ROWS):
        row = program * ROWS + step
        if row < rows:
            at, inside, factor = row * WIDTH + columns, columns < WIDTH, tl.load(rstd + row)
            unit = tl.load(total + at, inside, 0.0).to(tl.float32) * factor
            d_scaled = tl.load(d_outputs + at, inside, 0.0).to(tl.float32)
            d_gain += d_scaled * unit
            d_unit = d_scaled * gain
            d_x = (d_unit - unit * (tl.sum(d_unit * unit, 0) / WIDTH)) * factor
            if d_total is not None:
                d_x += tl.load(d_total + at, inside, 0.0).to(tl.float32)
            tl.store(d_inputs + at, d_x, inside)
    if d_weights is not None:
        tl.store(d_weights + program * WIDTH + columns, d_gain, columns < WIDTH)


def _options(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 512)), **OPTIONS}


def normalized(inputs: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    total, width = inputs, inputs.shape[-1]
    if update is not None:
        total = inputs.new_empty(inputs.shape, dtype=torch.promote_types(inputs.dtype, update.dtype))
        update = update.contiguous()
    outputs = inputs.new_empty(inputs.shape, dtype=torch.promote_types(total.dtype, weight.dtype))
    rstd = inputs.new_empty(*inputs.shape[:-1], 1, dtype=torch.float32)
    _norm_forward[(rstd.numel(),)](
        inputs.contiguous(), update, weight, total, outputs, rstd, float(eps), **_options(width)
    )
    return outputs, total, rstd


def gradients(
    d_outputs: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, rstd: Tensor, weight_grad: bool
) -> tuple[Tensor, Tensor | None]:
    rows, width, each = rstd.numel(), total.shape[-1], ROWS_SUMMED if weight_grad else 1
    programs, d_inputs = triton.cdiv(rows, each), total.new_empty(total.shape)
    # Shares are summed afterwards, since atomic additions would round differently from run to run.
    d_weights = rstd.new_empty(programs, width) if weight_grad else None
    given = (None if tensor is None else tensor.contiguous() for tensor in (d_outputs, d_total, total, weight, rstd))
    _norm_backward[(programs,)](*given, d_inputs, d_weights, rows, ROWS=each, **_options(width))
    return d_inputs, None if d_weights is None else d_weights.sum(0)
