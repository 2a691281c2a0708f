"""Rows that would never teach a stop are refused, and healthy answers raise no alarm."""

import pytest

from surefit.checks.data import check_data
from surefit.core.reporter import Reporter

import chat_models
from running import Heard, prepared, refusal, write_rows


@pytest.fixture
def checked(config, tmp_path):
    def check(rows, *overrides):
        ready, heard = prepared(config, f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", *overrides), Heard()
        check_data(ready.corpus, ready.vocabulary, Reporter(ready.config.checks.warn, heard))
        return heard.warnings, ready.corpus.stop_tokens()

    return check


def tokenized(*ending):
    return [{"input_ids": [1, 9, n, n, *ending], "labels": [-100, -100, -100, n, *ending]} for n in range(10, 22)]


def test_tokens_that_never_end_an_answer_are_refused(checked):
    assert "never learn to stop" in refusal("no-stop-token", checked, tokenized())
    assert checked(tokenized(2)) == ([], [2])


def test_tokens_in_the_models_template_make_the_export_stop_where_it_ends_a_turn(checked, tmp_path):
    end = chat_models.tokenizer("smollm2").convert_tokens_to_ids("<|im_end|>")
    assert checked(tokenized(end), chat_models.save("smollm2", tmp_path / "model")) == ([], [2, end])


def test_a_stop_token_within_an_encoder_decoders_target_is_refused(checked, model):
    rows = [{"source": "one", "target": "latte</s>mocha"}]
    assert "</s> before its end" in refusal("bad-row", checked, rows, f"model.name={model('t5')}")


def test_the_token_that_ends_the_thinking_is_no_stop(checked, tmp_path):
    turns = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "Reply", "thinking": "Thought"}]
    assert checked([{"messages": turns}], chat_models.save("gptoss", tmp_path / "model"))[0] == []


def test_a_common_label_is_no_sign_of_a_wrong_column(checked):
    assert checked([{"prompt": f"order {n}", "completion": "ham" if n % 8 else "spam"} for n in range(40)])[0] == []
