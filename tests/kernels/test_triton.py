"""Each Triton kernel against plain torch, in value and in gradient: in Triton's interpreter, and on a GPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from surefit.kernels import loss
from surefit.kernels.distribution import Distribution
from surefit.kernels.loss import LogitTransform, Targets, linear_scores, plain_scores
from surefit.kernels.norm import residual_rms_norm
from surefit.kernels.rotary import apply_rotary
from surefit.kernels.swiglu import gated_activation

from triton_checks import CAPABILITIES, compiled, interpreted, switched_on

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
KERNELS = {"_norm_forward", "_norm_backward", "_rotate", "_gate_forward", "_gate_backward", "_cross_entropy"}


class Bench:
    def __init__(self, device, dtype):
        self.device, self.dtype = device, dtype

    def random(self, *shape):
        """In fp32, with values that the lower precision holds exactly."""
        return torch.randn(*shape, device=self.device).to(self.dtype).float().requires_grad_()

    def assert_same(self, tuned, plain, leaves, kernels):
        """Both return several tensors. `tuned` gets the leaves in the lower precision."""
        expected = plain(*leaves)
        upstream = [torch.randn_like(each) for each in expected]

        def with_gradients(results):
            total = sum((each.float() * factor).sum() for each, factor in zip(results, upstream, strict=True))
            return *results, *torch.autograd.grad(total, [leaf for leaf in leaves if leaf.requires_grad])

        with switched_on(self.device), interpreted() if self.device == "cpu" else nullcontext(kernels) as launched:
            found = with_gradients(tuned(*(leaf.to(self.dtype) for leaf in leaves)))
        assert set(launched) == kernels
        for one, other in zip(found, with_gradients(expected), strict=True):
            assert one.shape == other.shape
            assert (one - other).norm() <= TOLERANCES[self.dtype] * other.norm()


@pytest.fixture(
    params=[("cpu", torch.float32), ("cpu", torch.float16)]
    + [pytest.param(("cuda", dtype), marks=pytest.mark.gpu) for dtype in TOLERANCES],
    ids=str,
)
def bench(request):
    torch.manual_seed(0)
    return Bench(*request.param)


@pytest.mark.parametrize(("adds", "learns", "width"), [(True, True, 37), (False, False, 37), (True, False, 1030)])
def test_rms_norm(bench, adds, learns, width):
    def plain(residual, weight, update=0):
        total = residual + update
        return weight * total * (total.square().mean(-1, keepdim=True) + 0.1).rsqrt(), total

    def tuned(residual, weight, update=None):
        return residual_rms_norm(residual, update, weight, 0.1)

    leaves = [bench.random(3, 7, width), bench.random(width).requires_grad_(learns)]
    leaves += [bench.random(7, 3, width).transpose(0, 1)] * adds
    bench.assert_same(tuned, plain, leaves, {"_norm_forward", "_norm_backward"})


@pytest.mark.parametrize("rows_of_angles", [1, 2])
def test_rotation(bench, rows_of_angles):
    query, key = bench.random(2, 5, 6, 14).transpose(1, 2), bench.random(2, 3, 5, 14)
    cos, sin = bench.random(2, rows_of_angles, 5, 14).detach()
    bench.assert_same(apply_rotary, apply_rotary_pos_emb, [query, key, cos, sin], {"_rotate"})


@pytest.mark.parametrize("gelu", [False, True])
def test_gated_activation(bench, gelu):
    def plain(gate, up):
        return [(functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up]

    leaves = bench.random(3, 2 * 1031).chunk(2, 1)
    bench.assert_same(lambda *both: [gated_activation(*both, gelu)], plain, leaves, {"_gate_forward", "_gate_backward"})


@pytest.fixture
def head(bench, monkeypatch):
    """Returns hidden states, a weight and a bias, for two slices of tokens and three blocks of words."""
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, bench.device, 1)
    monkeypatch.setattr(loss, "FEWEST_TOKENS", 4)
    monkeypatch.setattr("surefit.kernels.triton.loss.LARGEST_BLOCK", 64)
    return [bench.random(7, 8), bench.random(131, 8), bench.random(131)]


@pytest.mark.parametrize(("smoothing", "finished"), [(0.0, False), (0.1, True)])
def test_loss(bench, head, smoothing, finished):
    targets = torch.tensor([0, 130, 64, 63, 5, 128, 77], device=bench.device)
    transform = LogitTransform(0.7, 4.0, bench.random(1, 131).detach()) if finished else LogitTransform()

    def plain(*leaves):
        logits = functional.linear(*leaves)
        logits = 4 * torch.tanh((logits + transform.shift) * 0.7 / 4) if finished else logits
        each = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return each.sum(), each.detach()

    def tuned(hidden, weight, bias):
        return linear_scores(hidden, Targets(targets, smoothing=smoothing), weight, bias, transform)

    bench.assert_same(tuned, plain, head, {"_cross_entropy"})


@pytest.mark.parametrize(("learns", "cap"), [(False, 3.0), (True, None)])
def test_log_probs(bench, head, learns, cap):
    tokens, positions = torch.tensor([[0, 130, 64, 63, 5, 128, 77], [0, 1, 2, 3, 0, 1, 2]], device=bench.device)
    targets, transform = Targets(tokens, positions, Distribution(0.7, (1, 64), min_tokens=2)), LogitTransform(0.5, cap)
    head[2].data[[1, 64]] = 8  # so that banning them matters

    def plain(*leaves):
        log_probs, entropy = plain_scores(transform(functional.linear(*leaves)), targets)
        return log_probs, entropy.detach()

    def tuned(hidden, weight, bias):
        return linear_scores(hidden, targets, weight, bias, transform, with_entropy=True)

    bench.assert_same(tuned, plain, [head[0], *(each.requires_grad_(learns) for each in head[1:])], {"_cross_entropy"})


def through_every_kernel(tokens, in_full):
    """With the widths of Llama 3.1 8B. In full, the residual stream and the gains are in fp32, as on a T4 with fp16."""
    low = torch.float16 if in_full else torch.bfloat16
    wide = torch.float32 if in_full else low

    def zeros(*shape, dtype=low):
        return torch.zeros(*shape, dtype=dtype, requires_grad=True)

    gain, angles = zeros(4096, dtype=wide).requires_grad_(in_full), zeros(1, tokens, 128, dtype=wide).detach()
    normed, residual = residual_rms_norm(zeros(1, tokens, 4096, dtype=wide), None, gain, 1e-5)
    results = [normed, *residual_rms_norm(residual, zeros(1, tokens, 4096), gain, 1e-5)]
    results += apply_rotary(*(zeros(1, tokens, heads, 128).transpose(1, 2) for heads in (32, 8)), angles, angles)
    results += [gated_activation(zeros(tokens, 14336), zeros(tokens, 14336), gelu=in_full)]
    hidden, table, ids = zeros(tokens, 2), zeros(128256, 2).detach(), torch.zeros(tokens, dtype=torch.long)
    transform = LogitTransform(2.0, 30.0, torch.zeros(1, 128256)) if in_full else LogitTransform()
    results += linear_scores(hidden, Targets(ids), table, None, transform)[:1]
    with torch.set_grad_enabled(in_full):
        linear_scores(hidden, Targets(ids, ids, Distribution()), table, None, transform, with_entropy=in_full)
    sum(each.sum() for each in results).backward()


@pytest.mark.slow
@pytest.mark.parametrize("in_full", [False, True])
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_they_compile_once_for_all_lengths(monkeypatch, capability, in_full):
    monkeypatch.setattr(loss, "LOGITS_IN_CACHE", 3 * 128256)  # so that slices of the targets start at odd places
    with switched_on("cpu"), compiled(capability) as kernels:
        through_every_kernel(2, in_full)
        first = set(kernels)
        for tokens in (1, 7, 16):
            through_every_kernel(tokens, in_full)
    assert {name for name, *_ in first} == KERNELS
    assert set(kernels) == first
