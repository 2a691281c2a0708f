"""What is typed for a key that takes text is that text, on the command line and in a file."""

import json
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surefit.config import Draft, load_config
from surefit.config.data import PromptFormat
from surefit.config.stages import split

from running import refusal

BASE = {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}, "output": "out"}


def value_of(config, key):
    def inside(value, part):
        return (
            value[int(part)]
            if isinstance(value, list)
            else value[part]
            if isinstance(value, dict)
            else getattr(value, part)
        )

    return reduce(inside, key.split("."), config)


@pytest.mark.parametrize(
    "override",
    [
        "data.system=Route this: billing",
        "data.system=yes",
        "data.system=# Task",
        "data.system=Rank it # from 1 to 5",
        'data.system="Yes" or "no"',
        'data.system={"label": "spam"}',
        "data.system=- first\n- second",
        "data.system=*Important* & !urgent",
        "data.system=&c. and so on",
        "data.system=2026-01-31",
        "data.prefix=translate: ",
        "data.prefix= ",
        "data.separator=|",
        "data.separator=;",
        "data.separator=~",
        "data.separator==",
        "data.prompt={question} on {date}",
        "data.prompt={text}",
        "data.prompt={question}: {context}",
        "data.chat_template={% for m in messages %}{{ m.content }}{% endfor %}",
        "data.train.0.system=No: never",
        "data.fields.source=no",
        "data.template_options.style=Be brief: very",
        "model.revision=1e10",
        "model.revision=1.10",
        "model.special_tokens.pad_token=[PAD]",
        "output=007",
    ],
)
def test_text_is_what_was_typed(override):
    key, _, typed = override.partition("=")
    assert value_of(load_config(BASE, ["data.train=[{path: x}]", override]), key) == typed


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("train.sample_prompts=What is: this?", "", ["What is: this?"]),
        ("train.sample_prompts=[INST] Hello", "", ["[INST] Hello"]),
        ("train.sample_prompts=[a, no, 007]", "", ["a", "no", "007"]),
        ("adapter={type: prompt};adapter.init_text=[a] b", "adapter.init_text", "[a] b"),
        ("data.train={path: x, subset: 1.10}", "data.train.0.subset", "1.10"),
        ("data.train={a,b}.jsonl", "data.train.0.path", "{a,b}.jsonl"),
        ('data.prompt={format: "Q: {instruction}"}', "", PromptFormat(format="Q: {instruction}")),
        ("data.system=x;data.system=null", "data.system", None),
        ("data.system=x;data.system=", "data.system", None),
        ("data.system='null'", "", "null"),
        (r'data.system="one\ntwo"', "", "one\ntwo"),
        ("data.template_options.enable_thinking=false", "", False),
        ("data.supervise=[user, assistant]", "", ["user", "assistant"]),
        ("optimizer.warmup_steps=10%", "", "10%"),
        ("optimizer.warmup_steps=10", "", 10),
        ("train.seed=010", "", 10),
        ("model.config.rope_scaling={factor: 2}", "", {"factor": 2}),
        (
            r"objective={type: grpo, rewards: [{function: format}]};objective.rewards.0.options.pattern=Answer: \d+",
            "objective.rewards.0.options.pattern",
            r"Answer: \d+",
        ),
    ],
)
def test_lists_sections_quotes_and_null_keep_their_meaning(override, key, value):
    assert value_of(load_config(BASE, override.split(";")), key or override.partition("=")[0]) == value


PIECES = [*"{}[]:#&*!|>'\"%@`,-?=~ \n\\", ": ", " #", "yes", "null", "007", "1e5", "1.10", "word", "é"]
TEXT_KEYS = ["data.system", "data.prefix", "model.revision", "data.train.0.system", "track.wandb.name"]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join), st.sampled_from(TEXT_KEYS), st.booleans()
)
def test_any_text_arrives_whole_typed_bare_or_in_quotes(text, key, in_a_stage):
    values = BASE | {"data": {"train": [{"path": "x"}]}}
    is_special = text == "null" or (text.strip()[:1] in ("'", '"') and text.strip()[0] == text.strip()[-1])
    for typed in [json.dumps(text)] + [text] * (not is_special):
        if in_a_stage:
            stage = split(Draft(values | {"stages": {"a": {"train": {}}}}), [f"stages.a.{key}={typed}"])["a"]
            assert value_of(stage.draft.validate(), key) == text
        else:
            assert value_of(load_config(values, [f"{key}={typed}"]), key) == text


@pytest.mark.parametrize("text", ["007", "1.10", "no", "1_000", "0x1F", "12:30", "2026-01-31", "1.0e+3", "="])
def test_text_in_a_file_is_what_was_written(tmp_path, text):
    (tmp_path / "run.yml").write_text(
        f"model: {{name: some/model, revision: &text {text}}}\n"
        f"data:\n  train:\n  - <<: {{subset: {text}}}\n    path: x\n  turns: {{roles: {{{text} : user}}}}\n"
        f"stages: {{a: {{data: {{system: *text}}, train: {{sample_prompts: [{text}]}}}}}}\n"
        f"output: {text}\n"
    )
    config = split(Draft.read(tmp_path / "run.yml"), [])["a"].draft.validate()
    data = config.data
    found = config.model.revision, data.train[0].subset, data.system, *data.turns.roles, *config.train.sample_prompts
    assert (*found, config.output) == (text,) * 5 + (f"{text}/a",)


def test_a_number_is_not_read_in_base_60():
    assert "train.steps" in refusal("bad-config", load_config, BASE, ["train.steps=1:30"])


@pytest.mark.parametrize(
    ("written", "override", "kept"),
    [
        ({"prompt": "On {date}"}, "data.chat_template=chatml", {"prompt", "chat_template"}),
        ({"chat_template": "chatml"}, "data.prompt=On {date}", {"prompt", "chat_template"}),
        ({"prompt": {"format": "{instruction}"}}, "data.chat_template=chatml", {"chat_template"}),
        ({"chat_template": "chatml"}, "data.prompt={format: '{instruction}'}", {"prompt"}),
        ({"chat_template": "chatml"}, "data.prompt.format={instruction}", {"prompt"}),
    ],
)
def test_only_a_prompt_that_is_a_section_replaces_a_template(written, override, kept):
    config = load_config(BASE | {"data": BASE["data"] | written}, [override])
    assert config.data.model_fields_set - {"train"} == kept
