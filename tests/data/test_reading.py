"""The keys that say how a source's rows are read."""

import os

import pytest

from running import Heard, prepared, refusal, write_rows

ROW = {"instruction": "Add", "input": "1 and 2", "output": "3", "system": "Be brief"}
PROMPT = "data.prompt={format: 'Q: {instruction} ({input}) A:', no_input_format: '{{%}} {instruction} A:'}"
CHAT = [{"role": role, "content": text} for role, text in (("system", "s"), ("user", "q"), ("assistant", "a"))]


def test_a_prompt_format(seen):
    heard = Heard()
    texts = seen([ROW, ROW | {"input": ""}], PROMPT, "data.ignore=system", heard=heard)
    assert texts == ["<s>Q: Add (1 and 2) A:⟦3</s>⟧", "<s>{%} Add A:⟦3</s>⟧"]
    assert "columns not used: system" in heard.notes
    more = "data.prompt.system_format='[{system}]'", "data.prompt.answer_format=' {answer}.'", "data.system=Usual"
    texts = seen([ROW, ROW | {"system": ""}], PROMPT, *more)
    assert texts == [f"<s>[{system}]Q: Add (1 and 2) A:⟦ 3.</s>⟧" for system in ("Be brief", "Usual")]
    assert "system_format" in refusal("unused-column", seen, [ROW], PROMPT)
    assert "no such column" in refusal("bad-config", seen, [ROW], "data.prompt.format='{question}'")


def test_the_export_asks_as_training_did(config):
    ready = prepared(config, PROMPT, "data.system=Usual")
    asked = ready.corpus.tokenizer_for_export().apply_chat_template(
        CHAT[1:2], tokenize=False, add_generation_prompt=True
    )
    assert asked == "<s>Usual\n\n{%} q A:"


def test_turns_under_other_names(seen):
    turns = [{"who": "boss", "says": "s"}, {"who": "me", "says": "q"}, {"who": "it", "says": "no", "keep": False}]
    turns += [{"who": "me", "says": "q"}, {"who": "it", "says": "a"}]
    names = "{role: who, content: says, train: keep, roles: {boss: system, me: user, it: assistant}, drop_system: true}"
    (text,) = seen([{"messages": turns}], f"data.turns={names}", "data.chat_template=mistral_tekken")
    assert text == "<s>[INST]q[/INST]no</s>[INST]q[/INST]⟦a</s>⟧"


def test_each_source_has_its_own_template(seen, tmp_path):
    chat = {"path": write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}]), "chat_template": "model or vicuna"}
    texts = seen([ROW | {"system": ""}], PROMPT, f"data.train={[chat, str(tmp_path / 'rows.jsonl')]}")
    assert texts == ["<s>s USER: q ASSISTANT:⟦ a</s>⟧", "<s>Q: Add (1 and 2) A:⟦3</s>⟧"]


def test_mistrals_system_text_is_in_the_last_question_as_when_it_answers(seen):
    assert seen([{"messages": CHAT + CHAT[1:]}], "data.chat_template=mistral_tekken") == [
        "<s>[INST]s\n\nq[/INST]⟦a</s>⟧",
        "<s>[INST]q[/INST]a</s>[INST]s\n\nq[/INST]⟦a</s>⟧",
    ]


@pytest.mark.parametrize(
    ("rows", "override", "cause"),
    [
        ([{"text": "words"}], "data.supervise=all", "data.supervise has no effect on text rows"),
        ([ROW], "data.overlong=split", "data.overlong has no effect on alpaca rows"),
        ([ROW], "data.turns.role=who", "data.turns has no effect on alpaca rows"),
        ([ROW], "data.template_options={thinking: false}", "does not read thinking"),
        ([ROW], "data.supervise=[user]", "should list assistant"),
    ],
)
def test_a_key_that_could_not_act_is_refused(seen, rows, override, cause):
    assert cause in refusal("bad-config", seen, rows, override)


def test_a_shared_key_that_every_source_replaces_is_refused(config):
    config["data"] = {"train": {"path": config["data"]["train"], "chat_template": "llama3"}, "chat_template": "gemma"}
    assert "every source has its own" in refusal("bad-config", prepared, config)


@pytest.mark.parametrize(
    ("split", "kept"), [("train", "0123456789"), ("train[:30%]", "012"), ("train[4:6]", "45"), ("train[-20%:]", "89")]
)
def test_a_slice_of_a_file(seen, tmp_path, split, kept):
    path = write_rows(tmp_path / "ten.jsonl", [{"text": str(n)} for n in range(10)])
    assert seen({"path": path, "split": split}) == [f"⟦<s>{n}</s>⟧" for n in kept]


def test_repeats_are_left_out_across_sources_and_counted(config, tmp_path):
    one, two, held = (
        write_rows(tmp_path / f"{texts}.jsonl", [{"text": t} for t in texts]) for texts in ("aba", "bc", "cd")
    )
    config["data"] = {"train": [one, two, one], "eval": held, "deduplicate": True}
    heard = Heard()
    ready = prepared(config, heard=heard)
    texts = [
        [ready.vocabulary.tokenizer.decode(each.input_ids[1]) for each in examples]
        for examples in (ready.corpus.in_file_order(), ready.corpus.held_out_examples())
    ]
    assert texts == [["a", "b", "c"], ["d"]]
    assert f"1 of 3 examples repeat earlier ones, and are left out; the first is {one} line 3" in heard.notes


def test_a_transform_and_its_change_reach_the_tokens(seen, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    file = tmp_path / "shape.py"
    for ending in "!?":
        file.write_text(
            f"def shape(row, tokenizer):\n    return {{'text': row['a'] + {ending!r} + tokenizer.pad_token}}\n"
        )
        os.utime(file, (0, 0))
        assert seen([{"a": "x"}], f"data.transform={file}:shape") == [f"⟦<s>x{ending}<pad></s>⟧"]
    text = refusal("bad-config", seen, [{"a": "x"}, {"b": "y"}], f"data.transform={file}:shape", "data.bad_rows=drop")
    assert "rows.jsonl line 2" in text and "shape.py line 2" in text
