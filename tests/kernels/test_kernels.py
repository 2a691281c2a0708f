"""Each tuned path against its plain form, in value and in gradient."""

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from surefit.kernels import loss
from surefit.kernels.attention import Lengths, Pattern, packed_attention, plain_attention
from surefit.kernels.gating import swiglu
from surefit.kernels.lora import lora_linear
from surefit.kernels.norm import rms_norm

pytestmark = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)


@pytest.fixture
def random(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(*shape, device=device, requires_grad=True)


@pytest.fixture
def assert_same(device, dtype):
    def check(tuned, plain, *leaves):
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            found = tuned().float()
        expected = plain()
        upstream = torch.randn_like(expected)
        pairs = [(found, expected)]
        pairs += zip(*(torch.autograd.grad(side, leaves, upstream) for side in (found, expected)), strict=True)
        for one, other in pairs:
            assert (one - other).norm() / other.norm() < (1e-5 if dtype == torch.float32 else 3e-2)

    return check


@pytest.mark.parametrize(
    "pattern",
    [Pattern(True), Pattern(True, 0.3, window=4), Pattern(True, window=1), Pattern(True, softcap=1.5), Pattern(False)],
    ids=str,
)
@pytest.mark.parametrize("biased", [False, True])
def test_attention(random, assert_same, device, pattern, biased):
    queries = (7, 1, 12, 4)
    keys = queries if pattern.causal else (3, 9, 2, 10)
    query, key, value = random(1, 4, 24, 16), random(1, 2, 24, 16), random(1, 2, 24, 16)
    bias = random(1, 4, 24, 24) if biased else None

    def plain():
        pieces = zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True)
        each = [
            plain_attention(q, k, v, pattern, bias[..., : q.shape[2], : k.shape[2]] if biased else None)
            for q, k, v in pieces
        ]
        return torch.cat(each, 2).transpose(1, 2)

    lengths = Lengths(queries, torch.device(device)), Lengths(keys, torch.device(device))
    leaves = [value] if pattern.window == 1 else [query, key, value]
    assert_same(lambda: packed_attention(query, key, value, *lengths, pattern, bias), plain, *leaves)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("kernel", ["linear", "recomputed"])
def test_sliced_loss(random, assert_same, monkeypatch, device, smoothing, finished, kernel):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, device, 1)
    hidden, weight, bias = random(301, 8), random(2500, 8), random(2500)
    targets = torch.randint(2500, (301,), device=device)
    finish = loss.Finish(0.7, 4.0, random(1, 2500).detach()) if finished else loss.Finish()

    def head(inputs):
        return functional.linear(inputs, weight, bias)

    def tuned():
        if kernel == "linear":
            return loss.linear_loss(hidden, targets, weight, bias, finish, smoothing)[0]
        return loss.recomputed_loss(hidden, targets, head, 2500, finish, smoothing)[0]

    def plain():
        logits = 4 * torch.tanh((head(hidden) + finish.shift) * 0.7 / 4) if finished else head(hidden)
        return functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)

    assert_same(tuned, plain, hidden, weight, bias)


def test_lora(random, assert_same):
    inputs, a, b, weight, bias = (
        random(2, 9, 16),
        random(4, 16),
        random(24, 4),
        random(24, 16).detach(),
        random(24).detach(),
    )
    assert_same(
        lambda: lora_linear(inputs, weight, bias, a, b, 0.5),
        lambda: functional.linear(inputs, weight, bias) + inputs @ a.T @ b.T * 0.5,
        *(inputs, a, b),
    )


def test_rms_norm(random, assert_same, dtype):
    inputs, plain = random(2, 9, 16), LlamaRMSNorm(16, eps=0.1)
    plain.weight = torch.nn.Parameter(random(16))
    assert_same(
        lambda: rms_norm(inputs.to(dtype), plain.weight.to(dtype), 0.1), lambda: plain(inputs), inputs, plain.weight
    )


def test_swiglu(random, assert_same, dtype):
    gate, up = random(9, 16), random(9, 16)
    assert_same(lambda: swiglu(gate.to(dtype), up.to(dtype)), lambda: functional.silu(gate) * up, gate, up)
