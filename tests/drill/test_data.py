import shutil
from pathlib import Path

import pytest
import transformers

from surefit.core.events import Shown

import tiny
from running import Heard, generate, metrics, prepared, refusal, train, write_rows

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:\n{% endif %}"
TALK = [{"role": "user", "content": "one latte"}, {"role": "assistant", "content": "two mochas"}]


def with_tokenizer(model, tmp_path, tokenizer, **attributes):
    folder = shutil.copytree(model(), tmp_path / "base")
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.save_pretrained(folder)
    return f"model.name={folder}"


def rows(tmp_path, values):
    return f"data.train={write_rows(tmp_path / 'rows.jsonl', values)}"


def pieces_shown(config, *overrides):
    heard = Heard()
    train(config, *overrides, heard=heard)
    return [tuple(piece) for piece in next(event for event in heard if isinstance(event, Shown)).pieces]


@pytest.mark.slow
@pytest.mark.drill("D1")
def test_pad_is_eos(config, model, tmp_path):
    talks = [{"prompt": f"order {n}", "completion": " ".join(["latte"] * n)} for n in range(1, 9)]
    settings = f"model.name={model(initializer_range=0.3)}", "model.special_tokens.pad_token=</s>"
    result = train(config, *settings, rows(tmp_path, talks), "train.batch_size=8", "train.steps=120")
    assert [generate(result.output, talk["prompt"]) for talk in talks[:4]] == [talk["completion"] for talk in talks[:4]]


@pytest.mark.drill("D1")
def test_rows_that_were_masked_by_the_pad_tokens_id(config, tmp_path):
    padded = [{"input_ids": [1, 9, n, 2, 2], "labels": [-100, -100, n, -100, -100]} for n in range(10, 18)]
    assert "rows.jsonl line 1" in refusal("no-stop-token", train, config, rows(tmp_path, padded))


@pytest.mark.drill("D2")
def test_a_template_and_a_tokenizer_that_both_write_bos(config, model, tmp_path):
    base = with_tokenizer(model, tmp_path, tiny.tokenizer(), chat_template=TEMPLATE)
    assert pieces_shown(config, base, rows(tmp_path, [{"messages": TALK}]))[0][0].startswith("<s>user")
    doubled = rows(tmp_path, [{"input_ids": [1, 1, 9, 2]}])
    refusal("doubled-start", train, config, doubled, f"output={tmp_path / 'doubled'}")


@pytest.mark.drill("D3")
@pytest.mark.parametrize(("long", "code"), [(20, "no-examples"), (15, "rows-lost"), (2, None)])
def test_prompts_that_fill_the_length(config, tmp_path, long, code):
    talks = [{"prompt": "latte " * (200 if n < long else 1), "completion": f"mocha {n}"} for n in range(20)]
    settings, heard = (rows(tmp_path, talks), "data.max_length=32"), Heard()
    needed = max(
        example.tokens for example in prepared(config, settings[0], "data.max_length=999").corpus.in_file_order()
    )
    if code:
        said = refusal(code, train, config, *settings)
    else:
        assert train(config, *settings, heard=heard).status == "done"
        said = heard.warnings[0]
    for fact in (f"{long} of 20 rows", "data.max_length 32", f"up to {needed}"):
        assert fact in said


@pytest.mark.drill("D4")
def test_training_in_another_template_than_the_models(config, model, tmp_path):
    base = with_tokenizer(model, tmp_path, tiny.tokenizer(), chat_template=TEMPLATE)
    settings = base, rows(tmp_path, [{"messages": TALK}]), "data.chat_template=chatml"
    exported = transformers.AutoTokenizer.from_pretrained(train(config, *settings).model)
    trained = next(prepared(config, *settings).corpus.in_file_order()).input_ids.tolist()
    assert exported.apply_chat_template(TALK)["input_ids"][: len(trained)] == trained
    assert "<|im_end|>" in exported.decode(trained)


@pytest.mark.slow
@pytest.mark.drill("D5", "D9", "N6")
@pytest.mark.parametrize(
    ("kind", "precision", "device"),
    [
        *[(kind, "fp32", "cpu") for kind in ("llama", "gemma2", "t5", "bart")],
        *[("bloom", precision, "cpu") for precision in ("fp32", "bf16", "fp16")],
        *[pytest.param("bart", precision, "cuda", marks=pytest.mark.gpu) for precision in ("bf16", "fp16")],
    ],
)
def test_a_short_row_among_long_ones(config, model, tmp_path, kind, precision, device):
    """Packed or padded, against the plain model on each row alone."""
    lengths = [2, 40, 40, 40, 39, 40, 40]
    given = [
        {"input_ids": [5 + n] * 40, "labels": list(range(20 + n, 20 + n + size))} for n, size in enumerate(lengths)
    ]
    given = given if kind in ("t5", "bart") else [{"input_ids": row["labels"]} for row in given]
    settings = f"model.name={model(kind)}", rows(tmp_path, given), "train.batch_size=7", "train.micro_batch_tokens=999"
    train(config, *settings, f"train.precision={precision}", f"train.device={device}", "train.steps=1")
    expected, _ = tiny.plain_loss(tiny.load(model(kind)), prepared(config, *settings).corpus.in_file_order())
    assert metrics(config["output"], "loss") == [
        pytest.approx(expected.item(), rel=1e-5 if precision == "fp32" else 5e-3)
    ]


@pytest.mark.drill("D6")
def test_a_marker_after_a_newline_in_sentencepiece(config, model, tmp_path):
    base = with_tokenizer(model, tmp_path, tiny.tokenizer(sentencepiece=True), chat_template=TEMPLATE)
    pieces = pieces_shown(config, base, rows(tmp_path, [{"messages": TALK}]))
    assert [text for text, supervised in pieces if supervised] == ["two mochas</s>"]


@pytest.mark.drill("D7")
def test_a_token_that_only_the_tokenizer_has(config, model, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    late = rows(tmp_path, [*tiny.orders(), {"instruction": "a", "output": "<new>"}])
    text = refusal("bad-row", train, config, with_tokenizer(model, tmp_path, tokenizer), late)
    assert "'<new>' has id 420, and the model has 420 embeddings" in text
    assert not Path(config["output"], "metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.drill("D8")
def test_data_or_a_tokenizer_that_changed_behind_the_cache(config, model, tmp_path):
    base = with_tokenizer(model, tmp_path, tiny.tokenizer())

    def seen(completion, output):
        data = rows(tmp_path, [{"prompt": "one", "completion": completion}])
        return "".join(text for text, _ in pieces_shown(config, base, data, f"output={tmp_path / output}"))

    assert "latte" in seen("latte", "first")
    assert seen("mocha", "edited").startswith("<s>one")
    assert "mocha" in seen("mocha", "again")
    tiny.tokenizer("$A").save_pretrained(tmp_path / "base")
    assert seen("mocha", "swapped").startswith("one")
