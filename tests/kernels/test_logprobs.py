import pytest
import torch

from surefit.kernels import loss
from surefit.kernels.distribution import Distribution, draw, noise_size
from surefit.kernels.loss import LogitTransform, Targets, linear_logits, linear_scores, plain_scores, recomputed_scores

TOKENS, WIDTH, WORDS = 300, 16, 50
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", ["frozen", "kept", "computed again", "any layer"])
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_sliced_log_probs_equal_the_plain_ones(monkeypatch, device, path, half, cap):
    monkeypatch.setitem(loss.LOGITS_AT_ONCE, device, 128 * WORDS)
    monkeypatch.setattr(loss, "SLICES_KEPT", 3 if path == "kept" else 1)
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, WIDTH, device=device, requires_grad=True)
    head = torch.nn.Linear(WIDTH, WORDS, device=device).requires_grad_(path != "frozen")
    tokens, positions = torch.randint(3, WORDS, (TOKENS,), device=device), torch.arange(TOKENS, device=device) % 5
    targets, transform = Targets(tokens, positions, Distribution(0.7, (1, 2), min_tokens=2)), LogitTransform(1.5, cap)
    factors, learning = torch.randn(TOKENS, device=device), [hidden, *head.parameters()][: 1 if path == "frozen" else 3]

    def with_gradients(log_probs, entropy):
        return log_probs, entropy, *torch.autograd.grad(log_probs @ factors, learning)

    with torch.autocast(device, torch.bfloat16, enabled=half):
        if path == "any layer":
            found = recomputed_scores(hidden, targets, head, WORDS, transform)
        else:
            found = linear_scores(hidden, targets, head.weight, head.bias, transform, with_entropy=True)
    expected = with_gradients(*plain_scores(transform(head(hidden)), targets))
    for ours, plain in zip(with_gradients(*found), expected, strict=True):
        assert (ours - plain).norm() <= (2e-2 if half else 1e-5) * plain.norm()


def test_logits_far_from_zero_keep_their_differences_in_bf16():
    torch.manual_seed(0)
    hidden, table = torch.randn(8, WIDTH).bfloat16(), (torch.randn(WORDS, WIDTH) / 4).bfloat16()
    hidden[:, 0], table[:, 0] = 100, -1
    found = linear_logits(hidden, table, None, LogitTransform()).log_softmax(1)
    exact = (hidden.float() @ table.float().T).log_softmax(1)
    assert (found - exact).abs().max() < 0.03 < ((hidden @ table.T).float().log_softmax(1) - exact).abs().max()


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_are_drawn_as_often_as_they_are_likely(device):
    torch.manual_seed(0)
    draws, distribution = 100_000, Distribution(0.5, (3,), min_tokens=1)
    logits = torch.randn(1, 11, device=device).repeat(draws, 1)
    logits = distribution.adjust_(logits, torch.zeros(draws, device=device))
    tokens, log_probs = draw(logits, torch.rand(draws, noise_size(11), dtype=torch.float64))
    chances = logits[0].softmax(0)
    assert ((tokens.bincount(minlength=11) - draws * chances).abs() <= 4 * (draws * chances).sqrt()).all()
    assert chances[3] == 0
    torch.testing.assert_close(log_probs, chances.log()[tokens])
