"""Turns on each part of the fast path only after it has matched the plain path on the loaded model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from surefit.data.examples import Example
from surefit.diagnoses import describe
from surefit.events import Emit, Note
from surefit.events.pulse import pulse
from surefit.kernels.compiling import compiling
from surefit.kernels.gating import swiglu
from surefit.kernels.loss import Finish, linear_loss
from surefit.kernels.norm import rms_norm
from surefit.kernels.rotary import rotated
from surefit.models.exhaustion import is_out_of_memory
from surefit.models.hardware import Hardware
from surefit.models.language import LanguageModel
from surefit.models.model import Model
from surefit.models.packing import CannotPack
from surefit.models.tuning import tune, untune
from surefit.ranks.world import World

PROBE_TEXT = "The quick brown fox jumps over the lazy dog, and 12 more foxes follow it home before it gets dark."
PROBE_LENGTHS = (24, 13, 19)
FEWEST_PROBE_TOKENS = 6
HALF_TOLERANCE = 5e-2


def probes(examples: Sequence[Example], padding: int | None = None) -> list[Example]:
    """Short pieces of real examples, of unequal length, supervised throughout.

    With a classifier's `padding`, each ends as its text does, and not in that token.
    """
    pieces = []
    for index, length in enumerate(PROBE_LENGTHS):
        example = examples[index % len(examples)].plain
        ids = np.tile(example.input_ids, -(-FEWEST_PROBE_TOKENS // len(example.input_ids)))
        ids = (np.roll(ids, index) if padding is None else ids[: np.flatnonzero(ids != padding)[-1] + 1])[-length:]
        target = (example.labels if len(example.labels) else ids)[: length - 5]
        pieces.append(replace(example, input_ids=ids, labels=target if example.encoder_decoder else ids))
    return pieces


def tolerance(model: Model) -> float:
    """Relative error that rounding alone explains. A token that sees its neighbour is off by far more."""
    exact = model.hardware.precision == "fp32" and not (
        model.hardware.device.type != "cpu" and hasattr(model.base, "hf_quantizer")
    )
    return 2e-4 if exact else HALF_TOLERANCE


def _relative_error(found: Tensor, expected: Tensor, least_size: float = 1e-12) -> float:
    size = expected.float().square().mean().sqrt().clamp_min(least_size)
    return float((found.float() - expected.float()).square().mean().sqrt() / size)


def loss_error(found: Tensor, expected: Tensor) -> float:
    """Relative to at least 1, because rounding in the logits does not shrink as a well-learned loss does."""
    return _relative_error(found, expected, least_size=1.0)


@torch.no_grad()
def prove_fast_path(model: Model, examples: list[Example], world: World, emit: Emit) -> None:
    alone = [_observe(model, [example]) for example in examples]
    hidden, losses = (torch.cat(parts) for parts in zip(*alone, strict=True))
    if not all(world.gather("the plain path's loss", bool(losses.isfinite().all()))):
        emit(Note("the fast path is off, because the plain one gives no finite loss to compare it with", True))
        return  # whole examples come next, and are traced if they fare no better

    def mismatch(batch: list[Example]) -> str | None:
        return world.first_finding("proving the fast path", own_mismatch(batch))

    def own_mismatch(batch: list[Example]) -> str | None:
        try:
            found_hidden, found = _observe(model, batch)
        except Exception as error:  # any failure of the attempt is reported, and the plain path stands
            if is_out_of_memory(error):
                raise
            return describe(error)
        errors = _relative_error(found_hidden, hidden[: len(found_hidden)]), loss_error(found, losses[: len(found)])
        return None if all(error <= tolerance(model) for error in errors) else f"results differ by {max(errors):.1e}"

    tune(model.network)
    if reason := mismatch(examples[:1]):
        untune(model.network)
        emit(Note(f"fused layers are off, because they do not match this model ({reason})", warning=True))
    model.sliced = not model.architecture.scores
    if model.sliced and (reason := mismatch(examples[:1])):
        model.sliced = False
        emit(Note(f"all logits are computed, because the sliced loss does not match this model ({reason})", True))
    if not (reason := model.why_not_packed):
        model.pack(True)
        reason = mismatch(examples)
    if reason:
        model.pack(False)
        emit(Note(f"sequences are sorted by length and padded, because this model cannot keep them apart ({reason})"))


@torch.no_grad()
def prove_sharing(model: Model, examples: list[Example], world: World, emit: Emit) -> None:
    """After `prove_fast_path`, for a model with no dropout."""
    if not model.packed or model.architecture.encoder_decoder:
        return
    first, second = examples[:2]
    ids = np.concatenate([first.input_ids[: len(first.input_ids) // 2], second.input_ids])
    branches = [first, replace(first, input_ids=ids, labels=ids)]

    def scores() -> Tensor:
        return model.score(branches).log_probs if isinstance(model, LanguageModel) else model.outputs(branches)

    expected, model.shares = scores(), True
    try:
        error = loss_error(scores(), expected)
        own = None if error <= tolerance(model) else f"results differ by {error:.1e}"
    except CannotPack as failure:
        own = str(failure)
    if reason := world.first_finding("proving shared prompts", own):
        model.shares = False
        emit(Note(f"a prompt is computed again for each answer, because this model cannot share it ({reason})"))


def prove_compiled(model: Model, world: World) -> str | None:
    """Turns compiling on, or says why not. The model is not run, since a rank that failed would leave a collective."""
    pulse.enter("compiling")
    expected, compiling.on = _through_the_kernels(model.hardware), True
    try:
        error = _relative_error(_through_the_kernels(model.hardware), expected)
        own = None if error <= tolerance(model) else f"results differ by {error:.1e}"
    except TorchDynamoException as failure:
        own = describe(failure)
    reason = world.first_finding("proving the compiled kernels", own)
    compiling.on = not reason
    return reason


def _through_the_kernels(hardware: Hardware) -> Tensor:
    """Losses and a gradient, by way of every kernel that is compiled."""
    numbers = torch.arange(3 * 2 * 6 * 16.0, device=hardware.device).sin().to(hardware.dtype)
    inputs, angles, table = (part.clone() for part in numbers.view(3, 1, 2, 6, 16))
    with torch.enable_grad(), hardware.autocast():
        hidden = rotated(inputs.requires_grad_(), angles[:, 0], angles[:, 1]).view(12, 16)
        hidden = swiglu(rms_norm(hidden, table[0, 0, 0].float(), 1e-5).to(hidden.dtype), hidden)
        targets = torch.arange(12, device=hardware.device)
        total, each = linear_loss(hidden, targets, table.view(12, 16), None, Finish(), 0.0)
    return torch.cat([each, torch.autograd.grad(total, inputs)[0].flatten().float()])


@torch.no_grad()
def influence_of_later_tokens(model: Model, probe: Example) -> float:
    """On what enters the output layer at earlier positions, as a relative change."""
    if model.architecture.scores:  # it predicts no token, so it is only run
        model.outputs([probe])
        return 0.0
    half, other = (len(probe.labels) + 1) // 2, probe.labels.copy()
    other[half:-1] = np.where(other[half:-1] > 8, other[half:-1] - 1, 9)  # mBART starts its decoder with the last
    changed = replace(probe, labels=other, input_ids=probe.input_ids if probe.encoder_decoder else other)
    earlier = half if probe.encoder_decoder else model.virtual_tokens + half
    before, after = (_observe(model, [example])[0][:earlier] for example in (probe, changed))
    return _relative_error(after, before)


def _observe(model: Model, examples: list[Example]) -> tuple[Tensor, Tensor]:
    """What enters the output layer, where a leak between sequences shows most, and what comes out."""
    seen: list[Tensor] = []

    def note(_: Any, inputs: tuple[Tensor, ...]) -> None:
        seen.append(inputs[0].flatten(0, -2))

    head = model.head
    hook = head.register_forward_pre_hook(note) if head is not None else None
    try:
        losses = model.outputs(examples)
    finally:
        if hook:
            hook.remove()
    return seen[0] if seen else losses, losses
