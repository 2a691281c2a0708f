"""A GPU's two ways to attend over a packed row, against the definition, on the fake GPU and on a real one.

On the fake one, bins go through torch's own SDPA, and the variable-length kernel is a stand-in for FlashAttention.
"""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surefit.kernels import attention
from surefit.kernels.attention import packed_attention, plain_attention
from surefit.kernels.binned_attention import plan_bins
from surefit.kernels.packed_layout import Lengths, Pattern, rounded_width
from surefit.models.hardware import Hardware

from counting import CUDA, FakeGpu

UNEVEN, EVEN = (7, 1, 40, 4, 18, 9), (20, 17, 19)
# A prompt with branches of branches, an answer twice, and another prompt.
SHARED = Lengths((40, 46, 37, 37, 36, 9), CUDA, (0, 30, 33, 37, 30, 0))
CASES = {
    "causal": (Pattern(True), UNEVEN, UNEVEN, False),
    "even": (Pattern(True, 0.3), EVEN, EVEN, False),
    "window": (Pattern(True, window=4), EVEN, EVEN, False),
    "capped": (Pattern(True, 0.4, window=12, softcap=1.5), UNEVEN, UNEVEN, False),
    "encoder": (Pattern(False), UNEVEN, UNEVEN, True),
    "decoder": (Pattern(True), EVEN, EVEN, True),
    "cross": (Pattern(False), UNEVEN, (30, 5, 2, 11, 3, 60), False),
    "shared": (Pattern(True), SHARED, SHARED, False),
    "shared window": (Pattern(True, window=8), SHARED, SHARED, False),
    "shared capped": (Pattern(True, softcap=1.5), SHARED, SHARED, False),
}


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return FakeGpu() if request.param == "fake" else nullcontext()


def anew(lengths):
    return Lengths(lengths.each, CUDA, lengths.shared) if isinstance(lengths, Lengths) else Lengths(lengths, CUDA)


def assert_attends_as_defined(device, case, dtype):
    pattern, queries, keys, biased = CASES[case]
    queries, keys = anew(queries), anew(keys)
    sides = (4, queries), (2, keys), (2, keys)
    leaves = [torch.randn(1, heads, side.spans[-1][1], 16).to(dtype).float() for heads, side in sides]
    leaves += [torch.randn(1, 4, 2 * queries.max_span)] * biased
    distances = queries.max_span + torch.arange(queries.max_span)[:, None] - torch.arange(queries.max_span)
    query, key, value, *table = (leaf.requires_grad_() for leaf in leaves)
    each = []
    for own, seen in zip(queries.rows, keys.rows, strict=True):
        bias = table[0][..., distances[: len(own), : len(seen)]] if biased else None
        each.append(plain_attention(query[:, :, own], key[:, :, seen], value[:, :, seen], pattern, bias))
    expected = torch.cat(each, 2).transpose(1, 2)
    upstream = torch.randn_like(expected)
    expected = [expected, *torch.autograd.grad(expected, leaves, upstream)]
    with device:
        moved = [leaf.detach().to(CUDA, dtype).requires_grad_() for leaf in leaves]
        bias = moved[3][..., distances.to(CUDA)] if biased else None
        found = packed_attention(*moved[:3], queries, keys, pattern, bias).float()[:, torch.cat(queries.rows).to(CUDA)]
        found = [part.cpu() for part in (found, *torch.autograd.grad(found, moved, grad_outputs=upstream.to(CUDA)))]
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() / other.norm() < (1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(device, case, dtype):
    assert_attends_as_defined(device, case, dtype)
    pattern, *_, biased = CASES[case]
    if isinstance(device, FakeGpu):
        is_flash = dtype == torch.bfloat16 and not (biased or pattern.softcap)
        assert ("_varlen_attn" in device.count.operations) == is_flash


def test_a_kernel_that_cannot_group_heads(device, monkeypatch):
    monkeypatch.setattr(attention, "VARLEN_GROUPS_HEADS", False)
    assert_attends_as_defined(device, "shared", torch.bfloat16)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_the_backward_pass_drops_what_the_forward_pass_did(device, softcap):
    """Values that are one-hot show the weights, and the values' gradient shows them again."""
    lengths = Lengths((40, 10, 14), CUDA)
    with device:
        query, key = torch.randn(2, 1, 4, 64, 64, device=CUDA)
        value = torch.eye(64, device=CUDA).repeat(1, 4, 1, 1).requires_grad_()
        output = packed_attention(query, key, value, lengths, lengths, Pattern(False, None, None, 0.25, softcap), None)
        weights = output.transpose(1, 2)
        (again,) = torch.autograd.grad(weights, value, grad_outputs=value.detach())
        weights, again = weights.detach().cpu(), again.cpu()
    torch.testing.assert_close(again.mT, weights)
    within = torch.block_diag(*(torch.ones(length, length) for length in lengths.each)).bool()
    assert not weights[..., ~within].any()
    assert (weights[..., within] > 0).float().mean() == pytest.approx(0.75, abs=0.02)


@given(st.lists(st.integers(1, 40) | st.integers(1, 300), min_size=1, max_size=30), st.booleans())
def test_one_long_sequence_does_not_pad_the_rest(each, causal):
    lengths = Lengths(tuple(each), torch.device("cpu"))
    bins = plan_bins(lengths, lengths, Pattern(causal), False, torch.float32)
    assert (bins.count - 1) * max(each) <= 2 * sum(each)
    assert len(bins.queries) == bins.count * rounded_width(max(each))
    assert bins.queries[bins.slots].tolist() == list(range(sum(each)))


@pytest.mark.parametrize("pattern", [Pattern(True), Pattern(True, softcap=1.5)], ids=["shared", "capped"])
def test_neither_scores_nor_copies_of_a_prompt_are_kept(pattern):
    lengths, kept = anew(UNEVEN if pattern.softcap else SHARED), []
    with FakeGpu(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        inputs = torch.randn(3, 1, 4, lengths.spans[-1][1], 16, device=CUDA, dtype=torch.bfloat16, requires_grad=True)
        packed_attention(*inputs, lengths, lengths, pattern, None)
    assert 0 < sum(kept) <= inputs.numel()


def test_sdpa_stays_away_from_cudnn():
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    try:
        Hardware(torch.device("cpu"), "bf16")
        assert torch.backends.cuda.cudnn_sdp_enabled()
        Hardware(CUDA, "bf16")
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)
