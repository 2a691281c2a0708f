"""A beginning that several sequences share is computed once, to the same scores and gradients."""

import numpy as np
import pytest
import torch

from surefit.data.examples import Example
from surefit.data.packing import MicroBatcher, common_prefixes
from surefit.data.row_location import Place
from surefit.data.token_layout import IGNORED

import tiny
from running import Heard, prepared, train, trainer_of, write_rows

SHARING = [kind for kind in tiny.ARCHITECTURES if kind not in ("bart", "lfm2", "bloom", "t5")]


def answer(prompt, tokens, line=1):
    ids, labels = (np.array(each, np.int32) for each in ([*prompt, *tokens], [IGNORED] * len(prompt) + tokens))
    return Example(ids, labels, Place("rows", line))


PROMPT = list(range(20, 50))
# Branches of branches, an answer twice, one that is the beginning of another, and a prompt of its own.
ANSWERS = [answer(PROMPT, own) for own in ([9, 10, 11], [12], [9, 10, 13, 14], [9, 10, 11], [9])]
ANSWERS.insert(2, answer([60, 61], [9, 15]))


@pytest.fixture
def pairs(tmp_path):
    rows = [{"prompt": "Pick one.", "chosen": "Tea.", "rejected": "No."}] * 4
    return f"data.train={write_rows(tmp_path / 'pairs.jsonl', rows)}"


@pytest.mark.parametrize(
    ("kind", "objective", "adapter"),
    [(kind, "dpo", "null") for kind in SHARING]
    + [("llama", "dpo", "{type: prompt, virtual_tokens: 3}"), ("llama", "reward", "null"), ("gpt2", "reward", "null")],
)
def test_sharing_changes_nothing(config, model, pairs, kind, objective, adapter):
    overrides = f"model.name={model(kind)}", f"objective.type={objective}", f"adapter={adapter}", pairs
    ours, tokens = trainer_of(prepared(config, *overrides)).model, []
    ours.base.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))

    def scored():
        scores = ours.score(ANSWERS).log_probs if objective == "dpo" else ours(ANSWERS)[:, 0]
        weights = list(ours.trainable().values())
        return scores, torch.autograd.grad(scores, weights, torch.linspace(-1, 2, len(scores)), allow_unused=True)

    assert ours.shares_prefixes
    found, ours.shares_prefixes = scored(), False
    torch.testing.assert_close(found, scored(), rtol=1e-3, atol=1e-4)
    assert tokens == [40 + 2 * ours.inputs.added_tokens, 166 + 6 * ours.inputs.added_tokens]


def test_answers_to_other_rows_share_nothing():
    assert common_prefixes([answer(PROMPT, [9], 2), answer(PROMPT, [9], 1), answer(PROMPT, [8], 2)]) == [
        (1, 0),
        (2, 0),
        (0, 30),
    ]


def test_tokens_that_see_later_ones_are_not_shared(config, model, pairs):
    heard, name = Heard(), model("llama", is_causal=False)
    assert not trainer_of(
        prepared(config, f"model.name={name}", "objective.type=reward", pairs), heard
    ).model.shares_prefixes
    assert "its tokens see later ones" in heard.notes


def test_the_rehearsal_is_as_heavy_as_a_step(config, pairs):
    def note(layer, ids, _):
        if isinstance(layer, torch.nn.Embedding) and torch.is_grad_enabled():
            tokens.append(ids[0].numel())

    tokens = []
    with torch.nn.modules.module.register_module_forward_hook(note):
        train(config, "objective.type=reward", pairs, "train.steps=1", "train.batch_size=4")
    *rehearsed, step = tokens
    assert max(rehearsed) > step


def test_a_prompts_answers_stay_together_as_far_as_they_fit():
    groups = [[answer([line] * 50, [100 + each] * 10, line) for each in range(4)] for line in (1, 2)]
    mixed = [each for pair in zip(*groups, strict=True) for each in pair]
    lines = [[each.place.number for each in batch] for batch in MicroBatcher(90, True, shares_prefixes=True).cut(mixed)]
    assert lines == [[1] * 4, [2] * 4]
    assert list(map(len, MicroBatcher(70, True, shares_prefixes=True).cut(mixed))) == [2] * 4
