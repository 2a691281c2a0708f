"""A beginning that several sequences share is computed once, to the same scores and gradients."""

import numpy as np
import pytest
import torch

from surefit.data.examples import IGNORED, Example
from surefit.data.microbatches import Budget
from surefit.data.places import Place
from surefit.training.assembling import assemble

import tiny
from running import Heard, prepared, write_rows

SHARING = [kind for kind in tiny.ARCHITECTURES if kind not in ("bart", "lfm2", "bloom", "t5")]


def answer(prompt, tokens, line=1):
    ids, labels = (np.array(each, np.int32) for each in ([*prompt, *tokens], [IGNORED] * len(prompt) + tokens))
    return Example(ids, labels, Place("rows", line))


PROMPT = list(range(20, 50))
# Branches of branches, an answer twice, one that is the beginning of another, and a prompt of its own.
ANSWERS = [answer(PROMPT, own) for own in ([9, 10, 11], [12], [9, 10, 13, 14], [9, 10, 11], [9])]
ANSWERS.insert(2, answer([60, 61], [9, 15]))


@pytest.mark.parametrize(
    ("kind", "objective", "adapter"),
    [(kind, "dpo", "null") for kind in SHARING]
    + [("llama", "dpo", "{type: prompt, virtual_tokens: 3}"), ("llama", "reward", "null"), ("gpt2", "reward", "null")],
)
def test_sharing_changes_nothing(config, model, tmp_path, kind, objective, adapter):
    rows = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Pick one.", "chosen": "Tea.", "rejected": "No."}] * 4)
    overrides = f"model.name={model(kind)}", f"objective.type={objective}", f"adapter={adapter}", f"data.train={rows}"
    ours, tokens = assemble(prepared(config, *overrides), Heard()).model, []
    ours.base.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))

    def scored():
        scores = ours.score(ANSWERS).log_probs if objective == "dpo" else ours(ANSWERS)[:, 0]
        weights = list(ours.trainable().values())
        return scores, torch.autograd.grad(scores, weights, torch.linspace(-1, 2, len(scores)), allow_unused=True)

    assert ours.shares
    found, ours.shares = scored(), False
    torch.testing.assert_close(found, scored(), rtol=1e-3, atol=1e-4)
    assert tokens == [40 + ours.virtual_tokens, 166 + 6 * ours.virtual_tokens]


def test_a_prompts_answers_stay_together_as_far_as_they_fit():
    groups = [[answer([line] * 50, [100 + each] * 10, line) for each in range(4)] for line in (1, 2)]
    mixed = [each for pair in zip(*groups, strict=True) for each in pair]
    lines = [[each.place.number for each in batch] for batch in Budget(90, True, shares=True).cut(mixed)]
    assert lines == [[1] * 4, [2] * 4]
    assert list(map(len, Budget(70, True, shares=True).cut(mixed))) == [2] * 4
