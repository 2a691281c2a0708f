"""Data that would spoil a run, and healthy data that must pass in silence."""

import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from surefit.checks.data import check_data
from surefit.core.events import Shown
from surefit.core.reporter import Reporter

import tiny
from running import SHARED, Heard, needs_shared, prepared, refusal, train, write_rows

IDS = [[1, *range(10 + n, 18 + n), 2] for n in range(12)]


@pytest.fixture
def checked(config, tmp_path):
    def check(rows, *overrides):
        given = [f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"] if rows else []
        ready, heard = prepared(config, *given, *overrides), Heard()
        check_data(ready.corpus, ready.vocabulary, Reporter(ready.config.checks.warn, heard))
        return heard

    return check


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (lambda ids: {"input_ids": ids, "labels": [*ids[1:], -100]}, "shifted already"),
        (lambda ids: {"input_ids": ids, "labels": [-100, *ids[:-1]]}, "shifted already"),
        (lambda ids: {"input_ids": ids, "labels": [99] * len(ids)}, "not the input's tokens"),
        (lambda ids: {"input_ids": [*ids, 0, 0, 0]}, "padding is supervised"),
        (lambda ids: {"input_ids": [2, 2, 2, *ids]}, "padding is supervised"),
    ],
)
def test_bad_labels(checked, row, cause, stream):
    text = refusal("bad-labels", checked, list(map(row, IDS)), f"data.stream={stream}")
    assert cause in text
    assert "rows.jsonl line 1" in text


def test_an_encoder_decoders_padded_targets(checked, model):
    rows = [{"input_ids": ids, "labels": [9, 2, 0, 0, 0]} for ids in IDS]
    assert "padding" in refusal("bad-labels", checked, rows, f"model.name={model('t5')}")


@pytest.mark.parametrize(
    "row",
    [
        lambda ids: {"input_ids": ids},
        lambda ids: {"input_ids": ids, "labels": [-100] * 4 + ids[4:]},
        lambda ids: {"input_ids": [*ids, 2, 2, 2], "attention_mask": [1] * len(ids) + [0] * 3},
        lambda ids: {"input_ids": [*ids, 0, 0, 0], "labels": ids + [-100] * 3},
    ],
)
def test_sound_tokens_pass(checked, row):
    assert checked(list(map(row, IDS))).warnings == []


def test_every_fault_of_the_data_is_listed_at_once(checked):
    text = refusal("bad-labels", checked, [{"input_ids": [1, *ids, 0, 0, 0]} for ids in IDS])
    assert "also error[doubled-start]" in text


@pytest.mark.parametrize(
    ("row", "overrides", "warning"),
    [
        (lambda n: {"prompt": f"order {n}", "completion": "latte"}, [], "the same answer"),
        (lambda n: {"prompt": "order", "completion": f"{n}"}, [], "the same 1 prompts"),
        (lambda n: {"prompt": f"order {n}", "completion": "nan" if n % 6 else f"{n}"}, [], "83% of the examples"),
        (lambda n: {"prompt": f"say {'x' * 9}{n}.", "completion": f"{'x' * 9}{n}."}, [], "learn to copy"),
        (lambda n: {"prompt": f"{n % 3}", "completion": f"{n % 3}"}, [], "only 3 of the 24 training examples"),
        (
            lambda n: {"prompt": f"{n}", "completion": f"{n} latte" * 9},
            ["data.max_length=9", "data.overlong=truncate"],
            "teach the model to stop",
        ),
    ],
)
def test_odd_data_gets_a_warning(checked, row, overrides, warning):
    (found,) = checked(list(map(row, range(24))), *overrides).warnings
    assert warning in found


def test_a_stop_token_inside_an_answer_is_refused(checked):
    assert "before its end" in refusal("bad-row", checked, [{"prompt": "one", "completion": "a</s>and two mochas"}])


def test_held_out_rows_that_are_trained_on_are_counted(checked, tmp_path):
    held_out = write_rows(tmp_path / "eval.jsonl", tiny.orders()[38:48])
    (found,) = checked(tiny.orders()[:40], f"data.eval={held_out}").warnings
    assert found == f"2 of 10 held-out examples are also trained on; the first is {held_out} line 1"


def test_text_that_the_tokenizer_cannot_spell(checked, model, tmp_path):
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "</s>": 2, "probe": 3, "a": 4}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = shutil.copytree(model("t5"), tmp_path / "few-words")
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", eos_token="</s>").save_pretrained(folder)
    rows = [{"source": "a", "target": "你好 世界"}]
    assert "67% of the supervised tokens" in refusal("unknown-tokens", checked, rows, f"model.name={folder}")
    rare = [{"source": "a", "target": "a " * 18 + "你"}]
    assert "could never write them" in refusal("unknown-tokens", checked, rare, f"model.name={folder}")
    others = [{"source": "a " * n, "target": "a " * (n % 2 + 1)} for n in range(1, 11)]
    assert "2.2%" in checked(rare + others, f"model.name={folder}").warnings[0]


def test_what_is_shown(checked):
    rows = [{"input_ids": [1, *[9] * size, 2], "labels": [-100, *[9] * size, 2]} for size in (2, 3, 6, 18)]
    heard = checked(rows, "data.max_length=10", "data.overlong=truncate")
    assert [[supervised for _, supervised in e.pieces] for e in heard if isinstance(e, Shown)] == [[False, True]] * 3
    assert "4 to 10 tokens, median 5, 95% within 8; 85% supervised" in heard.notes
    assert "data.max_length cuts off 27.0% of all tokens and 30.3% of the supervised" in heard.notes


def test_a_check_can_be_turned_down_to_a_warning(config, tmp_path):
    rows, heard = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, *ids]} for ids in IDS]), Heard()
    refusal("doubled-start", train, config, f"data.train={rows}", "checks.warn=bad-labels")
    assert train(config, f"data.train={rows}", "checks.warn=doubled-start", heard=heard).status == "done"
    assert [event.code for event in heard if getattr(event, "warning", False)] == ["doubled-start"]


@pytest.mark.slow
@pytest.mark.pretrained
@needs_shared
@pytest.mark.parametrize("name", ["alpaca/", "chat/openai_", "chat/tools_sharegpt_", "imdb/", "gsm8k/"])
def test_real_data_passes_in_silence(checked, name):
    settings = [f"data.train={SHARED}/{name}test.jsonl"] + ["data.fields={source: text, target: label}"] * (
        name == "imdb/"
    )
    assert checked(None, "model.name=HuggingFaceTB/SmolLM2-135M-Instruct", *settings).warnings == []


def test_rows_that_alternate_are_both_seen(checked):
    assert checked([{"prompt": f"{n}", "completion": ("yes", "no")[n % 2]} for n in range(800)]).warnings == []


def test_held_out_data_is_checked_too(checked, tmp_path):
    shifted = write_rows(
        tmp_path / "a.jsonl", [{"input_ids": IDS[0]}, {"input_ids": IDS[1], "labels": [*IDS[1][1:], -100]}]
    )
    assert "a.jsonl line 2" in refusal("bad-labels", checked, None, f"data.eval={shifted}")
    pairs = write_rows(tmp_path / "b.jsonl", [{"prompt": "one", "completion": "latte"}])
    assert "differently from the training data's" in checked(None, f"data.eval={pairs}").warnings[0]


def test_a_source_that_is_never_drawn_from(checked, tmp_path):
    rare = write_rows(tmp_path / "rare.jsonl", [{"instruction": "one", "output": "latte"}])
    sources = f"data.train=[{{path: {tiny.ORDERS}, weight: 1}}, {{path: {rare}, weight: WEIGHT}}]"
    assert "draws nothing" in checked(None, sources.replace("WEIGHT", "0.01")).warnings[0]
    assert checked(None, sources.replace("WEIGHT", "0.2")).warnings == []
