"""Each tuned path against its plain form, in value and in gradient."""

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from surefit.kernels import loss, matmul
from surefit.kernels.attention import packed_attention, plain_attention
from surefit.kernels.dropout import dropout
from surefit.kernels.lora import FrozenLinear, add_lora_update, lora_linears, stacked
from surefit.kernels.norm import residual_rms_norm, rms_norm
from surefit.kernels.packed_layout import Lengths, Pattern
from surefit.kernels.rotary import apply_rotary
from surefit.kernels.swiglu import gated_activation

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


@pytest.fixture(params=[False, True], ids=["torch", "oneDNN"])
def either_library(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: request.param)
    monkeypatch.setattr(matmul, "FEWEST_OPERATIONS", 1)


@pytest.fixture
def on_cpu(device):
    if device != "cpu":
        pytest.skip("this kernel is for a CPU")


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
@pytest.mark.parametrize("queries", [(7, 1, 12, 4), (300, 100, 20, 130)], ids=["one tile", "many"])
def test_attention(random, assert_same, device, pattern, biased, queries):
    # Where queries and keys are different tokens, as across T5's stacks, no position is relative to another.
    keys, total = queries if pattern.causal or biased else queries[::-1], sum(queries)
    query, key, value = random(1, 4, total, 16), random(1, 2, total, 16), random(1, 2, total, 16)
    table, distances = random(1, 4, 2 * total), total + torch.arange(total)[:, None] - torch.arange(total)

    def tuned():
        return packed_attention(query, key, value, *lengths, pattern, table[..., distances] if biased else None)

    def plain():
        bias = table[..., distances]
        pieces = zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True)
        each = [
            plain_attention(q, k, v, pattern, bias[..., : q.shape[2], : k.shape[2]] if biased else None)
            for q, k, v in pieces
        ]
        return torch.cat(each, 2).transpose(1, 2)

    lengths = Lengths(queries, torch.device(device)), Lengths(keys, torch.device(device))
    leaves = [value] if pattern.window == 1 else [query, key, value] + [table] * biased
    assert_same(tuned, plain, *leaves)


@pytest.mark.parametrize("window", [None, 40])
def test_attention_over_shared_beginnings(random, assert_same, on_cpu, window):
    lengths = Lengths((200, 260, 170, 170, 30), torch.device("cpu"), shared=(0, 150, 160, 170, 0))
    assert lengths.rows[2].tolist() == [*range(150), *range(200, 210), *range(310, 320)]
    (query, key, value), pattern = (random(1, heads, 350, 16) for heads in (4, 2, 2)), Pattern(True, window=window)

    def tuned():
        return packed_attention(query, key, value, lengths, lengths, pattern, None)[:, torch.cat(lengths.rows)]

    def plain():
        each = [plain_attention(*(x[:, :, own] for x in (query, key, value)), pattern, None) for own in lengths.rows]
        return torch.cat(each, 2).transpose(1, 2)

    assert_same(tuned, plain, query, key, value)


def test_attention_whose_keys_have_much_in_common(random, assert_same, dtype, on_cpu):
    """As under Qwen2's biases. The inputs are exact in bf16, and scores near 1,000 would not be."""
    query, key, value = (random(1, 2, 50, 16) for _ in range(3))
    query.data, key.data = (query * 4).round() / 4 + 8, (key * 4).round() / 4 + 32
    lengths, pattern = Lengths((50,), torch.device("cpu")), Pattern(True, 0.05)
    assert_same(
        lambda: packed_attention(query, key, value, lengths, lengths, pattern, None),
        lambda: plain_attention(query, key, value, pattern, None).transpose(1, 2),
        value,
    )


def test_attention_with_dropout(random, assert_same, on_cpu):
    """Values that are one-hot show which weights were kept."""
    query, key, value = (random(1, 2, 64, 64) for _ in range(3))
    lengths, pattern = Lengths((64,), torch.device("cpu")), Pattern(False, dropout=0.25)

    def tuned(value=value):
        torch.manual_seed(1)
        return packed_attention(query, key, value, lengths, lengths, pattern, None).transpose(1, 2)

    kept = tuned(torch.eye(64).expand(1, 2, 64, 64)) > 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
    assert_same(tuned, lambda: ((query @ key.mT / 8).softmax(-1) * kept / 0.75) @ value, query, key, value)


def test_dropout(random, assert_same, dtype, on_cpu):
    def tuned(values):
        torch.manual_seed(1)
        return dropout(values.to(dtype), 0.1)

    values, kept = random(9999, 4), tuned(torch.ones(9999, 4)) > 0
    assert kept.float().mean(0).tolist() == pytest.approx([0.9] * 4, abs=0.01)  # one draw serves four elements
    assert not torch.equal(kept, dropout(torch.ones(9999, 4), 0.1) > 0)
    assert_same(lambda: tuned(values), lambda: values * kept * (65536 / 58982), values)


def test_rotation(random, assert_same, dtype):
    query, key, cos, sin = random(2, 3, 9, 16), random(2, 1, 9, 16), *random(2, 2, 9, 16).detach()
    assert_same(
        lambda: torch.cat(apply_rotary(query.to(dtype), key.to(dtype), cos, sin), 1),
        lambda: torch.cat(apply_rotary_pos_emb(query, key, cos, sin), 1),
        *(query, key),
    )


def test_an_update_beside_any_layer(random, assert_same):
    outputs, inputs, a, b = random(2, 9, 24), random(2, 9, 16), random(4, 16), random(24, 4)
    assert_same(
        lambda: add_lora_update(outputs, inputs, a, b, 0.5),
        lambda: outputs + inputs @ a.T @ b.T * 0.5,
        *(outputs, inputs, a, b),
    )
    assert add_lora_update(outputs[:, :0], inputs[:, :0], a, b, 0.5).shape == (2, 0, 24)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("kernel", ["linear", "recomputed"])
def test_sliced_loss(either_library, random, assert_same, monkeypatch, device, smoothing, finished, kernel):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, device, 1)
    monkeypatch.setattr(loss, "LOGITS_IN_CACHE", 1000)
    monkeypatch.setattr(matmul, "ELEMENTS_ADDED_AT_ONCE", 4000)
    hidden, weight, bias = random(301, 8), random(2500, 8), random(2500)
    targets = torch.randint(2500, (301,), device=device)
    transform = loss.LogitTransform(0.7, 4.0, random(1, 2500).detach()) if finished else loss.LogitTransform()

    def head(inputs):
        return functional.linear(inputs, weight, bias)

    def tuned():
        if kernel == "linear":
            return loss.linear_scores(hidden, loss.Targets(targets, smoothing=smoothing), weight, bias, transform)[0]
        return loss.recomputed_scores(hidden, loss.Targets(targets, smoothing=smoothing), head, 2500, transform)[0]

    def plain():
        logits = 4 * torch.tanh((head(hidden) + transform.shift) * 0.7 / 4) if finished else head(hidden)
        return functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)

    assert_same(tuned, plain, hidden, weight, bias)


def test_linear(either_library, random, dtype):
    if dtype != torch.float32:
        pytest.skip("this kernel is for fp32")
    leaves = inputs, weight, bias = random(2, 9, 16), random(24, 16), random(24)
    found, expected = matmul.linear(inputs, weight, bias), functional.linear(inputs, weight, bias)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(side, leaves, upstream) for side in (found, expected)))


@pytest.mark.parametrize("widths", [[24], [24, 7, 9]], ids=["alone", "joined"])
def test_lora(either_library, random, assert_same, dtype, widths):
    inputs, a, b = random(2, 9, 16), [random(4, 16) for _ in widths], [random(width, 4) for width in widths]
    layers = [FrozenLinear(random(width, 16).detach(), random(width).detach(), 12 / width) for width in widths]

    def plain(layer, a, b):
        return functional.linear(inputs, layer.weight, layer.bias) + inputs @ a.T @ b.T * layer.scale

    assert_same(
        lambda: torch.cat(lora_linears(inputs, layers, *stacked([a, b], dtype)), 2),
        lambda: torch.cat(list(map(plain, layers, a, b)), 2),
        *(inputs, *a, *b),
    )


def test_rms_norm(random, assert_same, dtype):
    inputs, plain = random(2, 9, 16), LlamaRMSNorm(16, eps=0.1)
    plain.weight = torch.nn.Parameter(random(16))
    assert_same(
        lambda: rms_norm(inputs.to(dtype), plain.weight.to(dtype), 0.1), lambda: plain(inputs), inputs, plain.weight
    )


def test_rms_norm_of_a_residual_sum(random, assert_same, dtype):
    residual, update, plain = random(2, 9, 16), random(2, 9, 16), LlamaRMSNorm(16, eps=0.1)
    plain.weight = torch.nn.Parameter(random(16))
    assert_same(
        lambda: torch.cat(residual_rms_norm(residual, update.to(dtype), plain.weight, 0.1)),
        lambda: torch.cat([plain(residual + update), residual + update]),
        *(residual, update, plain.weight),
    )


@pytest.mark.parametrize("gelu", [False, True])
def test_gated_activation(random, assert_same, dtype, gelu):
    gate, up = random(9, 16), random(9, 16)
    assert_same(
        lambda: gated_activation(gate.to(dtype), up.to(dtype), gelu),
        lambda: (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up,
        *(gate, up),
    )
