"""Under every real template, all that the assistant says is supervised once, through a token that stops the export."""

import json
import re
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from surefit.commands.generate import Generator, Sampling
from surefit.data.formats.conversations import conversation
from surefit.data.row_location import BadRow
from surefit.data.tokenization.answer_spans import render_answers
from surefit.data.tokenization.chat_template import ChatTemplate, shipped
from surefit.data.tokenization.stop_tokens import stops_of
from surefit.models.prompts import prompt_ids
from surefit.training.trained_model import TrainedModel

import chat_models
from chat_models import DEEPSEEKS_END
from running import SHARED, Heard, needs_shared, prepared, refusal, train, write_rows

FAULTS = SHARED.parent / "faults"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Given0", "parameters": PARAMETERS}}]


def ask(number):
    return {"role": "user", "content": f"Given{number}"}


def say(text="", thought=None, calls=()):
    made = [
        {"id": f"call0000{n}", "function": {"name": "weather", "arguments": {"city": city}}}
        for n, city in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": made}


def result(number, call=0):
    return {"role": "tool", "content": f"Given{number}", "tool_call_id": f"call0000{call}"}


def inline(text, thought):
    return say(f"<think>\n{thought}\n</think>\n\n{text}")


# The assistant's words are Said1, Said2 and so on; all that it reads is Given0, Given1 and so on.
TALKS = {
    "plain": [ask(1), say("Said1"), ask(2), say("<b>Said2")],
    "system": [{"role": "system", "content": "Given1"}, ask(2), say("Said1"), ask(3), say("Said2")],
    "reasoning": [ask(1), say("Said2", "Said1"), ask(2), say("Said4", "Said3")],
    "inline": [ask(1), inline("Said2", "Said1"), ask(2), inline("Said4", "Said3")],
    "call": [ask(1), say(calls=["Said1"]), result(2), say("Said2"), ask(3), say(calls=["Said3"])],
    "reasoned call": [ask(1), say("", "Said1", ["Said2"]), result(2), say("Said4", "Said3"), ask(3), say("Said5")],
    "text beside a call": [ask(1), say("Said1", calls=["Said2"]), result(2), say("Said3")],
    "two calls": [ask(1), say(calls=["Said1", "Said2"]), result(2), result(3, 1), say("Said3")],
}
NO_PLACE = {
    "system": "gemma|mistral_v3",
    "text beside a call": "llama3_1|llama3_2|mistral_7b_v0_3|mistral_nemo|muse_glimmer(_v2)?",
    "two calls": "llama3_1|llama3_2|gptoss",
}
# By family: the tokens that end an answer, and then one that hands over to a tool, if that is another.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [DEEPSEEKS_END],
    "gemma4_v[26]": ["<turn|>"],
    "gemma4|diffusion": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": [("</s>", "<|im_end|>")],
    "phi3|phi4_mini": ["<|end|>"],
    "lfm2|nemotron|phi4|qwen|smollm2": ["<|im_end|>"],
}


def real(name, **options):
    tokenizer, source = chat_models.tokenizer(name), chat_models.source(name)
    as_parts = shipped("as_parts") * ChatTemplate(source, tokenizer).needs_parts
    return ChatTemplate(as_parts + source, tokenizer, **options)


def talk(turns):
    return conversation(turns, "messages", tools=TOOLS if any(turn.get("tool_calls") for turn in turns) else None)


def bracketed(template, turns, *options):
    """Each example from its first question on, with what is supervised in brackets."""
    texts = []
    for written in render_answers(template, talk(turns), *options):
        text = written.text
        for start, end in sorted(written.spans, reverse=True):
            text = f"{text[:start]}⟦{text[start:end]}⟧{text[end:]}"
        texts.append(text[text.index("Given1") :])
    return texts


@pytest.mark.parametrize("name", chat_models.NAMES)
def test_every_template(name):
    template = real(name)
    stops, ends = stops_of(template), next((ends for family, ends in ENDS.items() if re.match(family, name)), None)
    for kind, turns in TALKS.items():
        if re.fullmatch(f"({NO_PLACE.get(kind)})(_training)?", name):
            with pytest.raises(BadRow, match=r"chat template (leaves out|rejects)"):
                render_answers(template, talk(turns))
            continue
        examples = render_answers(template, talk(turns))
        spans = [(each.text[:start], each.text[start:end]) for each in examples for start, end in each.spans]
        answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        for index, (context, said) in zip(answers, spans, strict=True):
            turn, where = turns[index], f"{kind}, turn {index}: {said!r}"
            assert sorted(re.findall(r"Said\d", said)) == sorted(re.findall(r"Said\d", str(turn))), where
            assert said.count("weather") >= len(turn["tool_calls"]) and "Given" not in said, where
            assert "<b>" in said or "<b>" not in turn["content"], where
            expected = re.findall(r"Given\d", str([turns[:index], talk(turns).tools]))
            assert set(re.findall(r"Given\d", context)) == set(expected), where
            assert [found.end() for found in stops.pattern.finditer(said)] == [len(said)], where
            assert not ends or said.endswith(ends[-1 if turn["tool_calls"] else 0]), where


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gemma4", "glm5", "gptoss", "qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("kind", ["reasoning", "reasoned call"])
def test_an_answer_that_reasons_follows_the_prompt_that_it_gets_at_inference(name, kind):
    template, fitted = real(name).fitted_to(talk(TALKS[kind]))
    contexts = [each.text[:start] for each in render_answers(real(name), talk(TALKS[kind])) for start, _ in each.spans]
    for index, context in zip(fitted.answers, contexts, strict=True):
        if "reasoning" in fitted.messages[index]:
            options = {"chat_template": template.source, "add_generation_prompt": True, "tokenize": False}
            asked = template.tokenizer.apply_chat_template(fitted.messages[:index], fitted.tools or None, **options)
            assert context == asked


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in chat_models.NAMES if "training" not in name])
def test_reasoning_in_a_field_and_in_the_text_are_the_same(name):
    template = real(name)
    for turns in (TALKS["reasoning"], TALKS["reasoned call"]):
        spelled = [
            inline(turn["content"], thought) | {"tool_calls": turn["tool_calls"]}
            if (thought := turn.get("reasoning_content"))
            else turn
            for turn in turns
        ]
        assert bracketed(template, spelled) == bracketed(template, turns)


def test_a_row_is_split_only_where_something_would_be_lost():
    counts = {kind: len(render_answers(real("qwen3"), talk(turns))) for kind, turns in TALKS.items()}
    assert counts == dict.fromkeys(TALKS, 1) | {"reasoning": 2, "inline": 2, "reasoned call": 2}
    (whole,) = render_answers(real("qwen3"), talk(TALKS["plain"]))
    assert whole.text == real("qwen3").render(talk(TALKS["plain"]).messages)


def test_further_roles_are_supervised_once_in_a_row_that_is_split():
    first, second = bracketed(real("qwen3"), TALKS["reasoning"], ["user"])
    assert first.startswith("Given1<|im_end|>⟧")
    assert re.findall("⟦(.*?)⟧", second, re.DOTALL) == [
        "Given2<|im_end|>",
        "<think>\nSaid3\n</think>\n\nSaid4<|im_end|>",
    ]


def test_a_stop_token_within_an_answer_is_refused_and_one_at_its_end_is_not_doubled():
    with pytest.raises(BadRow, match=r"turn 1 holds <\|im_end\|> before its end"):
        render_answers(real("smollm2"), talk([ask(1), say("Said1<|im_end|>Said2")]))
    assert bracketed(real("smollm2"), [ask(1), say("Said1<|im_end|>\n")])[0].endswith("\n⟦Said1<|im_end|>⟧\n")


def test_words_that_a_template_cuts_out_of_an_answer_are_refused():
    for name, text in (("gemma4", "One <|channel>two<channel|> three"), ("qwen3", "One <think>two</think> three")):
        with pytest.raises(BadRow, match="turn 1"):
            render_answers(real(name), talk([ask(1), say(text)]))


def test_text_that_looks_like_a_mark_or_a_tool_result_is_only_text():
    turns = [ask(1), say("~^1^~ Said1"), {"role": "user", "content": "<tool_response>x</tool_response>"}, say("Said2")]
    (text,) = bracketed(real("qwen3"), turns)
    assert re.findall("⟦(.*?)⟧", text, re.DOTALL) == ["~^1^~ Said1<|im_end|>", "<think>\n\n</think>\n\nSaid2<|im_end|>"]


WORDS = st.lists(st.sampled_from([*' \n\t"\\<>[]{}~^é你😀', "word", "<b>", "think", "~^3^~"]), max_size=5).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "ab", "B"]), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gemma4", "glm5", "gptoss", "lfm2_2_5", "llama3_1", "qwen3_6"])
def test_odd_characters_and_arguments_are_no_cause_for_a_refusal(name):
    template = real(name)

    @given(WORDS, WORDS, WORDS, VALUES)
    def check(before, after, thought, value):
        asked = {"role": "user", "content": f"{after}Given1{before}"}
        calling, text = say("", thought, [value]), f"{before}Said1{after}"
        turns = [asked, calling, result(2) | {"content": after}, say(text, thought), ask(3), say(text)]
        said = [each.text[start:end] for each in render_answers(template, talk(turns)) for start, end in each.spans]
        assert len(said) == 3 and "weather" in said[0] and not any("Given" in each for each in said)
        assert all(text.strip() in each for each in said[1:]) and all(thought.strip() in each for each in said[:2])

    check()


def test_a_run_of_the_first_format_keeps_its_text():
    """These are the texts of release 0.1.0, faults included."""
    texts = [bracketed(real(name, is_format_1=True), TALKS["inline"][:2]) for name in ("deepseek_r1_distill", "glm5")]
    assert texts == [
        [f"Given1<｜Assistant｜>⟦\n\nSaid2{DEEPSEEKS_END}⟧"],  # noqa: RUF001
        ["Given1<|assistant|><think>⟦Said1</think>Said2<|endoftext|>⟧"],
    ]
    (text,) = bracketed(real("gptoss", is_format_1=True), TALKS["plain"])
    assert "<|message|>Said1<|end|>⟧" in text


@needs_shared
@pytest.mark.parametrize("file", ["rows.jsonl", "field.jsonl"])
def test_reasoning_that_a_template_strips_from_the_only_answer(seen, tmp_path, file):
    base = chat_models.save("deepseek_r1_distill", tmp_path / "model")
    text = seen(str(FAULTS / "r1-think-dropped" / file), base)[0]
    assert text.endswith(f"<think>\n⟦Six sevens are forty-two.\n</think>\n\n42{DEEPSEEKS_END}⟧")


def test_a_pair_is_judged_on_its_reasoning_too(config, tmp_path):
    base = chat_models.save("deepseek_r1_distill", tmp_path / "model")
    row = {"prompt": [ask(1)], "chosen": [inline("Said1", "Right")], "rejected": [say("Said1", "Wrong")]}
    settings = base, f"data.train={write_rows(tmp_path / 'rows.jsonl', [row])}"
    ready = prepared(config, *settings, "objective.type=dpo")
    (pair,) = ready.corpus.in_file_order()
    answers = [ready.vocabulary.tokenizer.decode(side.answer) for side in pair.sequences]
    assert answers == [f"{thought}\n</think>\n\nSaid1{DEEPSEEKS_END}" for thought in ("Right", "Wrong")]
    assert "leaves out turn 1" in refusal("bad-row", prepared, config, *settings, "objective.type=reward")
    write_rows(tmp_path / "rows.jsonl", [row | {"chosen": TALKS["reasoning"][1:]}])
    assert "weight: 0" in refusal("bad-row", prepared, config, *settings, "objective.type=dpo")


@needs_shared
def test_text_beside_a_call(seen, tmp_path):
    rows = str(FAULTS / "text-beside-call" / "rows.jsonl")
    for name, hand_over in (("gptoss", "<|call|>"), ("gemma4", "<|tool_response>")):
        texts = seen(rows, chat_models.save(name, tmp_path / name))
        call, answer = re.findall("⟦(.*?)⟧", "".join(texts), re.DOTALL)
        assert "Let me look that up." in call and call.endswith(hand_over) and "At 06:40." in answer
    text = refusal("bad-row", seen, rows, chat_models.save("llama3_1", tmp_path / "llama"))
    assert "text beside a tool call 'Let me look that up.'" in text and "line 1" in text


def test_rows_that_are_split_are_counted(seen, tmp_path):
    heard, rows = Heard(), [{"messages": TALKS[kind]} for kind in ("plain", "reasoning")]
    assert len(seen(rows, chat_models.save("qwen3", tmp_path / "model"), heard=heard)) == 3
    assert "1 of 2 rows" in heard.notes and "an example for each answer" in heard.notes


def test_a_row_that_is_split_and_supervised_throughout_has_each_turn_once(seen, tmp_path):
    texts = seen(
        [{"messages": TALKS["reasoning"]}], chat_models.save("qwen3", tmp_path / "model"), "data.supervise=all"
    )
    supervised = "".join(re.findall("⟦.*?⟧", "".join(texts), re.DOTALL))
    assert re.findall(r"(?:Given|Said)\d", supervised) == ["Given1", "Said1", "Said2", "Given2", "Said3", "Said4"]


@pytest.mark.parametrize("name", ["cohere2", "gptoss", "inkling", "muse_spark", "smollm2"])
def test_a_generated_answer_goes_back_into_a_chat_as_its_content(name):
    template = real(name)
    (written,) = render_answers(template, talk(TALKS["plain"][:2]))
    generated = stops_of(template).pattern.sub("", written.text[slice(*written.spans[0])]).strip()
    ids = prompt_ids(template.tokenizer, "Given2", None, [ask(1), {"role": "assistant", "content": generated}])
    assert template.tokenizer.decode(ids) == template.render(talk(TALKS["plain"][:3]).messages, prompt=True)


def test_a_prompt_to_sample_from_keeps_its_system_turn(config, tmp_path):
    template = "data.chat_template='{% for m in messages if m.role != \"system\" %}{{ m.content }}</s>{% endfor %}'"
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": TALKS["system"][:2], "answer": "1"}])
    settings = (
        template,
        f"data.train={rows}",
        "objective={type: grpo, rewards: [{function: exact_answer}], max_new_tokens: 4}",
    )
    assert "leaves out turn 0, the system's text" in refusal("bad-row", prepared, config, *settings)


def test_a_template_that_reads_only_lists_of_parts(seen, tmp_path):
    (text,) = seen([{"messages": TALKS["plain"][:2]}], chat_models.save("smolvlm", tmp_path / "model"))
    assert text.endswith("User: Given1<end_of_utterance>\nAssistant:⟦ Said1<end_of_utterance>⟧\n")


@pytest.mark.slow
@needs_shared
def test_an_export_goes_on_after_its_thinking(config, tmp_path):
    """The base's own settings would stop it there too."""
    tokenizer = chat_models.tokenizer("gptoss")
    ends = tokenizer.convert_tokens_to_ids(["<|return|>", "<|call|>", "<|end|>"])
    base = chat_models.save("gptoss", tmp_path / "model", eos_token_id=[ends[0], ends[2]])
    rows = f"data.train={FAULTS / 'gptoss-stops-after-thinking' / 'rows.jsonl'}"
    output = train(config, base, rows, "train={steps: 90, batch_size: 2}", "optimizer.schedule=constant").output
    assert (
        Generator(TrainedModel.find(str(output), False), Sampling(60), Heard())
        .answer("6 times 7?")
        .endswith("<|end|><|start|>assistant<|channel|>final<|message|>It is 42.")
    )
    named = [json.loads((output / "model" / f"{name}config.json").read_text()) for name in ("generation_", "")]
    assert [each["eos_token_id"] for each in named] == [ends[:2], ends[0]]


def test_a_tool_use_template_is_used_and_kept(seen, config, tmp_path):
    # As Hermes's does, it fails without tools.
    named = {"default": chat_models.source("smollm2"), "rag": "{{ documents }}"}
    named["tool_use"] = "{% for tool in tools %}{% endfor %}" + chat_models.source("qwen2_5")
    base, heard = chat_models.save("qwen2_5", tmp_path / "model", named), Heard()
    rows = [{"messages": TALKS["call"], "tools": TOOLS}, {"messages": TALKS["plain"]}]
    texts = seen(rows, base, heard=heard)
    assert not heard.warnings
    output = train(config, base, f"data.train={tmp_path / 'rows.jsonl'}", "train.steps=1").output
    exported = AutoTokenizer.from_pretrained(output / "model")
    assert exported.chat_template == named
    for text, row in zip(texts, rows, strict=True):
        fitted = talk(row["messages"])
        assert re.sub("[⟦⟧]", "", text) == exported.apply_chat_template(
            fitted.messages, fitted.tools or None, tokenize=False
        )


def test_a_template_is_told_the_runs_day_and_its_export_reads_the_clock(seen, config, tmp_path):
    settings = chat_models.save("llama3_2", tmp_path / "model"), "data.date=2020-02-03"
    assert "Today Date: 03 Feb 2020\n" in seen([{"messages": TALKS["plain"]}], *settings)[0]
    corpus = prepared(config, *settings, f"data.train={tmp_path / 'rows.jsonl'}").corpus
    assert corpus.template().prints_date and "2020-02-03" in corpus.template().identity
    assert str(date.today().year) in corpus.tokenizer_for_export().apply_chat_template([ask(1)], tokenize=False)
    assert real("qwen3", day="2020-02-03").identity == real("qwen3", day="2021-02-03").identity
    format = "%A, %B %-d, %Y at %H:%M, 100%%d"
    template = ChatTemplate(f" {{{{ strftime_now('{format}') }}}}", corpus.template().tokenizer, "2020-02-03")
    assert template.render([ask(1)]) == " " + date(2020, 2, 3).strftime(format)


@needs_shared
@pytest.mark.parametrize("name", ["gemma4", "glm5", "gptoss", "mistral_medium_3_5", "qwen3"])
def test_real_conversations_with_tools(name):
    template = real(name)
    for line in (SHARED / "chat" / "tools_openai_test.jsonl").read_text(encoding="utf-8").strip().split("\n")[:15]:
        row = json.loads(line)
        read = conversation(row["messages"], "messages", tools=row.get("tools"))
        said = [each.text[start:end] for each in render_answers(template, read) for start, end in each.spans]
        for index, text in zip(read.answers, said, strict=True):
            turn = read.messages[index]
            assert turn["content"].strip() in text
            assert all(call["function"]["name"] in text for call in turn.get("tool_calls", []))
