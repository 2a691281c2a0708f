"""An overlong row never teaches a model not to stop."""

import shutil

import pytest
from torch import tensor
from transformers.models.mbart.modeling_mbart import shift_tokens_right

import tiny
from running import Heard, prepared, write_rows


def test_a_row_whose_answer_would_lose_its_end_is_left_out_and_counted(seen):
    rows, heard = [{"prompt": "qq", "completion": "z" * length} for length in (2, 3)], Heard()
    assert seen(rows, "data.max_length=6", heard=heard) == ["<s>qq⟦zz</s>⟧"]
    assert heard.warnings[0].startswith("1 of 2 rows dropped") and heard.warnings[0].endswith("line 2")


@pytest.mark.slow
def test_a_conversation_keeps_its_whole_answers_at_every_length(seen):
    turns = [{"role": ("user", "assistant")[at % 2], "content": "qz"[at % 2] * 4} for at in range(6)]
    rows, counts = [{"messages": turns}, {"messages": turns[:2]}], set()
    for length in range(28, 90, 3):
        text = seen(rows, "data.chat_template=mistral_tekken", f"data.max_length={length}")[0]
        assert text.endswith("⟦zzzz</s>⟧")
        counts.add(text.count("⟦zzzz</s>⟧"))
    assert counts == {1, 2, 3}


@pytest.mark.parametrize(("objective", "kept"), [("dpo", 1), ("reward", 2)])
def test_a_pair_is_cut_only_for_a_model_that_writes_nothing(seen, objective, kept):
    rows = [{"prompt": "q", "chosen": "z", "rejected": "j" * length} for length in (1, 30)]
    assert len(seen(rows, f"objective.type={objective}", "data.max_length=12")) == kept


@pytest.mark.parametrize("wrapping", ["$A </s> <s>", "<s> $A </s>"], ids=["mbart", "mbart-50"])
def test_an_mbart_target_is_whole_or_starts_its_decoder_as_a_whole_one_does(config, model, tmp_path, wrapping):
    folder = shutil.copytree(model("bart"), tmp_path / "mbart")
    tiny.tokenizer(wrapping).save_pretrained(folder)  # <s> stands where mBART has its language
    rows = [{"source": "q" * 20, "target": "z"}, {"source": "q", "target": "z" * 20}]
    keys = f"model.name={folder}", f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "data.max_length=8"
    (whole,) = prepared(config, *keys).corpus.in_file_order()
    assert (whole.place.number, len(whole.input_ids), len(whole.labels)) == (1, 8, 3)
    _, cut = prepared(config, *keys, "data.overlong=truncate").corpus.in_file_order()
    starts = {int(shift_tokens_right(tensor(each.labels)[None], 0)[0, 0]) for each in (whole, cut)}
    assert (len(cut.labels), len(starts)) == (8, 1)
