import shutil

import psutil
import pytest
import transformers

from surefit.core.events import Working

import tiny
from running import Heard, prepared, refusal, write_rows

PREAMBLE = "<s>Below is an instruction that describes a task"
REQUEST = "Write a response that appropriately completes the request.\n\n"


def test_alpaca(seen):
    rows = [{"instruction": "Add.", "input": "", "output": 4}, {"instruction": "Add.", "input": "1, 2", "output": "3"}]
    assert seen(rows) == [
        f"{PREAMBLE}. {REQUEST}### Instruction:\nAdd.\n\n### Response:\n⟦4</s>⟧",
        f"{PREAMBLE}, paired with an input that provides further context. {REQUEST}"
        "### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n⟦3</s>⟧",
    ]


def test_alpaca_with_system_and_history_in_a_named_template(seen):
    row = {"instruction": "c", "input": "d", "output": "e", "system": "s", "history": [["a", "b"]]}
    assert seen([row], "data.chat_template=chatml") == [
        "<s><|im_start|>system\ns<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n⟦b<|im_end|>⟧\n"
        "<|im_start|>user\nc\n\nd<|im_end|>\n<|im_start|>assistant\n⟦e<|im_end|>⟧\n"
    ]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("a la", "tte", "<s>a la⟦tte</s>⟧"),
        ("with ", "milk", "<s>with ⟦milk</s>⟧"),
        ("<s>Order:", " latte</s>", "<s>Order:⟦ latte</s>⟧"),
    ],
)
def test_where_a_prompt_meets_its_completion(seen, prompt, completion, expected):
    assert seen([{"prompt": prompt, "completion": completion}]) == [expected]


def test_a_sentencepiece_tokenizer_gives_the_ids_that_it_would_alone(config, tmp_path):
    tokenizer = tiny.tokenizer(sentencepiece=True)
    tokenizer.save_pretrained(tmp_path / "pieces")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Could I get", "completion": " two lattes"}])
    (example,) = prepared(config, f"model.tokenizer={tmp_path / 'pieces'}", f"data.train={rows}").corpus.in_file_order()
    assert example.input_ids.tolist() == [*tokenizer.encode("Could I get two lattes"), 2]
    assert tokenizer.decode(example.labels[example.labels != -100]) == "two lattes</s>"


@pytest.mark.parametrize(("kind", "start"), [("t5", ""), ("bart", "<s>")])
def test_an_encoder_decoder_gets_source_and_target(seen, model, kind, start):
    rows = [{"translation": {"en": "a dog", "de": "ein Hund"}}]
    settings = f"model.name={model(kind)}", "data.fields={source: translation.en, target: translation.de}"
    prefix = '{{ "it\'s" }} \\ '
    quoted = prefix.replace("'", "''")
    assert seen(rows, *settings, f"data.prefix='{quoted}'") == [f"{start}{prefix}a dog</s>⟦{start}ein Hund</s>⟧"]
    assert seen(rows, *settings, "data.max_length=3", "data.overlong=truncate")[0].partition("⟦")[0].endswith("</s>")
    assert "not raw text" in refusal("unknown-format", seen, [{"text": "x"}], settings[0])


def test_columns_that_belong_together_are_chosen_together(seen):
    assert seen([{"source": "web", "question": "q", "answer": "z"}]) == ["<s>q⟦z</s>⟧"]
    both = [{"prompt": "a", "completion": "b", "question": "q", "answer": "z"}]
    assert "prompt and question" in refusal("ambiguous-data", seen, both)
    assert seen(both, "data.fields={source: question, target: answer}", "data.ignore='*'") == ["<s>q⟦z</s>⟧"]


def test_columns_that_first_appear_far_down_are_not_lost_unseen(seen):
    rows = [{"instruction": "q", "output": "z"}] * 100
    assert "### Input:\nlate" in seen([*rows, rows[0] | {"input": "late"}])[-1]
    assert "line 101" in refusal("unused-column", seen, [*rows, rows[0] | {"note": "x"}], "data.bad_rows=drop")
    assert "line 101, field context" in refusal("bad-row", seen, [*rows, rows[0] | {"context": "late"}])


def test_blocks_keep_every_token(seen):
    blocks = seen([{"text": "qqq"}, {"text": "zzzzzz"}, {"text": "j"}], "data.blocks=true", "data.max_length=7")
    assert blocks == ["⟦<s>qqq</s><s>z⟧", "⟦zzzzz</s><s>⟧", "⟦j</s>⟧"]


def test_rows_already_tokenized(config, tmp_path):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [0, 5, 6, 7], "labels": [0, -100, 6, 7], "attention_mask": [0, 1, 1, 1]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    examples = list(prepared(config, f"data.train={write_rows(tmp_path / 'r.jsonl', rows)}").corpus.in_file_order())
    assert [example.input_ids.tolist() for example in examples] == [[5, 6, 7]] * 3
    assert [example.labels.tolist() for example in examples] == [[5, 6, 7], [-100, 6, 7], [-100, -100, 7]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5, 10**12]}, "outside the model's 420"),
        ({"input_ids": [5, 6], "labels": [6]}, "1 labels for 2 tokens"),
        ({"input_ids": [5, 6], "labels": [5, -100]}, "no supervised token"),
        ({"input_ids": [5, "a"]}, "whole numbers"),
    ],
)
def test_unusable_tokens_are_refused(seen, row, cause):
    assert cause in refusal("bad-row", seen, [row])


def test_a_token_with_no_embedding_is_refused_until_it_is_asked_for(seen, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "larger")
    larger = f"model.tokenizer={tmp_path / 'larger'}"
    assert "'<new>' has id 420" in refusal("bad-row", seen, [{"text": "<new>"}], larger)
    assert seen([{"text": "<new>"}], larger, "model.added_tokens=<new>") == ["⟦<s><new></s>⟧"]


LENGTHS = [{"prompt": "q" * asked, "completion": "z" * answered} for asked, answered in ((2, 2), (3, 9), (9, 2))]


def test_what_truncation_takes_is_counted(seen):
    heard = Heard()
    assert seen(LENGTHS, "data.max_length=6", "data.overlong=truncate", heard=heard) == ["<s>qq⟦zz</s>⟧", "<s>qqq⟦zz⟧"]
    truncated, dropped = heard.warnings
    assert truncated.startswith("1 of 3 rows truncated") and truncated.endswith("line 2")
    assert dropped.startswith("1 of 3 rows dropped") and dropped.endswith("line 3")


def test_the_other_rules_for_long_rows(seen):
    assert seen(LENGTHS, "data.max_length=6", "data.overlong=drop") == ["<s>qq⟦zz</s>⟧"]
    assert "line 2" in refusal("row-too-long", seen, LENGTHS, "data.max_length=6", "data.overlong=stop")
    assert "longest row has 14 tokens" in refusal("no-examples", seen, LENGTHS, "data.max_length=2")


@pytest.mark.parametrize("setting", ["data.blocks=true", "data.text_unit=paragraph"])
def test_a_data_setting_with_no_effect_is_refused(seen, setting):
    assert "no effect" in refusal("bad-config", seen, LENGTHS, setting)


def test_rows_longer_than_a_model_with_learned_positions_are_refused(seen, model):
    arguments = [{"text": "z" * 300}], f"model.name={model('gpt2')}", "data.max_length=512"
    assert "has 256" in refusal("bad-config", seen, *arguments)


def test_the_cache_is_reused_until_the_content_changes(seen, model, tmp_path):
    def tokenized(*arguments):
        heard = Heard()
        return seen(*arguments, heard=heard), any(isinstance(event, Working) for event in heard)

    assert tokenized([{"text": "qq"}]) == (["⟦<s>qq</s>⟧"], True)
    assert tokenized([{"text": "qq"}]) == (["⟦<s>qq</s>⟧"], False)
    assert tokenized([{"text": "zz"}]) == (["⟦<s>zz</s>⟧"], True)
    folder = shutil.copytree(model(), tmp_path / "copy")
    assert tokenized([{"text": "zz"}], f"model.name={folder}") == (["⟦<s>zz</s>⟧"], False)
    tiny.tokenizer("$A").save_pretrained(folder)
    assert tokenized([{"text": "zz"}], f"model.name={folder}") == (["⟦zz</s>⟧"], True)


def test_cached_tokens_are_not_mapped_and_a_cut_file_is_named(config, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFIT_CACHE", str(tmp_path / "cache"))
    corpus = prepared(config).corpus
    assert len(list(corpus.in_file_order())) == len(tiny.orders())
    (file,) = tmp_path.glob("cache/*/tokens.bin")
    assert str(file) not in [each.path for each in psutil.Process().memory_maps()]
    file.write_bytes(file.read_bytes()[:-4])
    assert "delete that folder" in refusal("cache-unusable", prepared, config)


@pytest.mark.pretrained
def test_t5s_own_tokenizer_agrees(config, tmp_path):
    name, row = "google/flan-t5-small", {"source": "A dog runs. ", "target": "Ein Hund läuft."}
    rows = write_rows(tmp_path / "rows.jsonl", [row])
    (example,) = prepared(config, f"model.name={name}", f"data.train={rows}").corpus.in_file_order()
    expected = transformers.AutoTokenizer.from_pretrained(name)(row["source"], text_target=row["target"])
    assert (example.input_ids.tolist(), example.labels.tolist()) == (expected["input_ids"], expected["labels"])
