"""The same rows give the same tokens from every container, and in every spelling."""

import csv
import datetime
import json

import datasets
import pandas
import pyarrow
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from surefit.commands.in_memory_datasets import with_datasets_saved

from running import refusal, write_rows, write_workbook

TOOLS = [
    {"name": name, "description": name, "parameters": {"type": "object", "properties": {key: {"type": "string"}}}}
    for name, key in (("tide", "port"), ("rain", "town"))
]
WRAPPED = [{"type": "function", "function": tool} for tool in TOOLS]

texts = st.text("ab7 ,;\"'{}\\ö東\n", max_size=8).map(lambda text: f"x{text}y")
calls = st.builds(
    lambda at, text: {"name": TOOLS[at]["name"], "arguments": {("port", "town")[at]: text}}, st.integers(0, 1), texts
)
exchanges = st.fixed_dictionaries(
    {
        "asked": texts,
        "calls": st.lists(calls, max_size=2),
        "beside": st.just("") | texts,
        "thought": st.just("") | texts,
        "result": texts,
        "answer": texts,
        "trained": st.booleans(),
    }
)


def openai(system, said, switch="weight"):
    turns = [{"role": "system", "content": system}] * bool(system)
    for each in said:
        off = {} if each["trained"] else {switch: 0}
        turns.append({"role": "user", "content": each["asked"]})
        if each["calls"]:
            made = [
                {"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
                for call in each["calls"]
            ]
            turns.append({"role": "assistant", "content": each["beside"] or None, "tool_calls": made} | off)
            turns[-1] |= {"reasoning_content": each["thought"]} if each["thought"] else {}
            turns += [{"role": "tool", "content": each["result"]} for _ in made]
        turns.append({"role": "assistant", "content": each["answer"]} | off)
    return {"messages": turns, "tools": WRAPPED}


def transformers(system, said):
    row = openai(system, said, "loss_mask")
    for call in (call["function"] for turn in row["messages"] for call in turn.get("tool_calls", [])):
        call["arguments"] = json.loads(call["arguments"])
    return row


def thinking(each):
    return f"<think>\n{each['thought']}\n</think>\n\n" * bool(each["thought"])


def sharegpt(system, said):
    turns = []
    for each in said:
        off = {} if each["trained"] else {"train": False}
        turns.append({"from": "human", "value": each["asked"]})
        if each["calls"]:
            made = json.dumps(each["calls"])
            made = f"{each['beside']}\n<tool_call>\n{made}\n</tool_call>" if each["beside"] else made
            turns.append({"from": "function_call", "value": thinking(each) + made} | off)
            turns += [{"from": "observation", "value": each["result"]} for _ in each["calls"]]
        turns.append({"from": "gpt", "value": each["answer"]} | off)
    return {"conversations": turns, "system": system, "tools": json.dumps(TOOLS)}


def llama_factory(system, said):
    def turn(role, weight, *parts):
        content = [{"type": kind, "value": value} for kind, value in parts if value]
        return {"role": role, "content": content, "loss_weight": float(weight)}

    turns = [turn("system", 0, ("text", system))] * bool(system)
    for each in said:
        turns.append(turn("user", 0, ("text", each["asked"])))
        if made := [("tool_call", json.dumps(call)) for call in each["calls"]]:
            turns.append(
                turn("assistant", each["trained"], ("reasoning", each["thought"]), ("text", each["beside"]), *made)
            )
            turns += [turn("tool", 0, ("text", each["result"])) for _ in made]
        turns.append(turn("assistant", each["trained"], ("text", each["answer"])))
    return {"messages": turns, "tools": json.dumps(WRAPPED)}


def swift(system, said):
    turns = []
    for each in said:
        loss = {"loss": each["trained"]}
        turns.append({"role": "user", "content": each["asked"]})
        if each["calls"] and (before := thinking(each) + each["beside"]):
            turns.append({"role": "assistant", "content": before} | loss)
        turns += [{"role": "tool_call", "content": json.dumps(call)} | loss for call in each["calls"]]
        turns += [{"role": "tool_response", "content": each["result"]} for _ in each["calls"]]
        turns.append({"role": "assistant", "content": each["answer"]} | loss)
    return {"system_prompt": system, "messages": turns, "tools": [json.dumps(tool) for tool in WRAPPED]}


def anthropic(system, said):
    turns = []
    for each in said:
        off = {} if each["trained"] else {"loss_scale": 0.0}
        turns.append({"role": "user", "content": [{"type": "text", "text": each["asked"]}]})
        if made := [{"type": "tool_use", "name": call["name"], "input": call["arguments"]} for call in each["calls"]]:
            before = [
                {"type": kind, kind: each[key]}
                for kind, key in (("thinking", "thought"), ("text", "beside"))
                if each[key]
            ]
            turns.append({"role": "assistant", "content": before + made} | off)
            turns.append(
                {"role": "user", "content": [{"type": "tool_result", "content": each["result"]} for _ in made]}
            )
        turns.append({"role": "assistant", "content": [{"type": "text", "text": each["answer"]}]} | off)
    tools = [{"input_schema" if key == "parameters" else key: value for key, value in tool.items()} for tool in TOOLS]
    return {"system": system, "messages": turns, "tools": tools}


def cells(rows):
    """A table holds a nested value as JSON."""
    as_cell = lambda value: json.dumps(value) if isinstance(value, list | dict) else value  # noqa: E731
    return [list(rows[0]), *([as_cell(value) for value in row.values()] for row in rows)]


def saved(container, rows, folder):
    path = folder / f"rows.{container.rpartition(' ')[2]}"
    match container:
        case "jsonl":
            write_rows(path, rows)
        case "wrapped json":
            path.write_text(json.dumps({"version": 2, "data": rows}, indent=1))
        case "columns json" | "index json" | "split json":
            pandas.DataFrame(rows).to_json(path, orient=container.split()[0])
        case "dataset csv":
            datasets.Dataset.from_list(rows).to_csv(path)
        case "csv" | "tsv":
            with path.open("w", newline="", encoding="utf-8-sig") as file:
                csv.writer(file, delimiter="," if container == "csv" else "\t").writerows(cells(rows))
        case "pandas csv":
            pandas.DataFrame(rows).to_csv(path)
        case "xlsx":
            write_workbook(path, Rows=cells(rows))
        case "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        case "dataset":
            return with_datasets_saved(datasets.Dataset.from_list(rows))
        case "dataset jsonl":
            datasets.Dataset.from_list(rows).to_json(path)
    return str(path)


CONTAINERS = ["jsonl", "wrapped json", "csv", "tsv", "pandas csv", "xlsx", "parquet", "dataset", "dataset jsonl"]
CONTAINERS += ["columns json", "index json", "split json"]
QUICK = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=120, phases=[Phase.generate])


@pytest.mark.slow
@QUICK
@given(
    conversations=st.lists(
        st.tuples(st.just("") | texts, st.lists(exchanges, min_size=1, max_size=2)), min_size=1, max_size=2
    ),
    spelling=st.sampled_from([openai, transformers, sharegpt, llama_factory, swift, anthropic]),
    container=st.sampled_from(CONTAINERS),
    template=st.sampled_from(["qwen3", "qwen2.5", "llama3"]),
)
def test_conversations(seen, model, tmp_path, conversations, spelling, container, template):
    for _, said in conversations:
        said[-1]["trained"] = True
    keys = f"data.chat_template={template}", f"model.name={model(max_position_embeddings=8192)}"
    expected = seen([openai(*each) for each in conversations], *keys)
    assert seen(saved(container, [spelling(*each) for each in conversations], tmp_path), *keys) == expected
    trained = "".join(part.partition("⟧")[0] for text in expected for part in text.split("⟦")[1:])
    assert all(each["answer"] in trained for _, said in conversations for each in said if each["trained"])


def plain_rows(system, pairs):
    *history, (asked, answer) = pairs
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return [
        {"system": system, "messages": turns},
        {"system": system, "conversation": [{"human": one, "assistant": other} for one, other in pairs]},
        {"system": system, "instruction": asked, "input": "", "output": answer, "history": history},
        {"system": system, "query": asked, "response": answer, "history": history},
        {"system_prompt": system, "problem": asked, "solution": answer, "history": history},
    ]


@pytest.mark.slow
@QUICK
@given(
    system=st.just("") | texts,
    pairs=st.lists(st.lists(texts, min_size=2, max_size=2), min_size=1, max_size=3),
    spelling=st.integers(1, 4),
    container=st.sampled_from(CONTAINERS),
)
def test_questions_and_answers(seen, chat_model, tmp_path, system, pairs, spelling, container):
    rows, name = plain_rows(system, pairs), f"model.name={chat_model()}"
    assert seen(saved(container, [rows[spelling]], tmp_path), name) == seen(rows[:1], name)


@pytest.mark.slow
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "answer",
    [42, 2.5, "007", {"size": "groß", "count": 2}, {"user": "bo", "model": "T"}, [{"type": "model", "value": "T"}]],
)
def test_an_answer_that_is_not_prose(seen, tmp_path, container, answer):
    text = json.dumps(answer, ensure_ascii=False).strip('"')
    is_cell = container.endswith(("csv", "tsv", "xlsx")) and isinstance(answer, dict | list)
    assert seen(saved(container, [{"prompt": "q", "completion": text if is_cell else answer}], tmp_path)) == [
        f"<s>q⟦{text}</s>⟧"
    ]


@pytest.mark.parametrize("container", ["xlsx", "parquet", "dataset"])
def test_a_typed_date(seen, tmp_path, container):
    day = datetime.datetime(2026, 1, 2)
    assert seen(
        saved(container, [{"prompt": "q", "completion": (day, "dd/mm/yyyy") if container == "xlsx" else day}], tmp_path)
    ) == ["<s>q⟦2026-01-02</s>⟧"]


@pytest.mark.parametrize("container", [*CONTAINERS, "dataset csv"])
def test_a_list_of_passages(seen, tmp_path, container):
    rows = [{"prompt": "q", "contexts": ["It's a.", 'b "c"', "d"], "completion": "z"}]
    assert seen(saved(container, rows, tmp_path)) == ['<s>q\n\nIt\'s a.\n\nb "c"\n\nd⟦z</s>⟧']


@pytest.mark.parametrize("text", ['{"role": "user", "content": "hi"}', '{"messages": []}', "[3, 1, 2]"])
def test_a_text_that_looks_like_turns_or_a_list_stays_text(seen, text):
    assert seen([{"prompt": "q", "context": text, "completion": text}]) == [f"<s>q\n\n{text}⟦{text}</s>⟧"]


def test_whole_columns_on_one_line_are_no_row(seen):
    assert "should be text" in refusal("bad-row", seen, [{"prompt": {"0": "q"}, "completion": {"0": "z"}}])


def test_the_items_of_openais_responses(seen):
    said = [{"asked": "q", "calls": [{"name": "tide", "arguments": {"port": "Hull"}}], "result": "6", "answer": "a"}]
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "q"}]},
        {"type": "function_call", "call_id": "c", "name": "tide", "arguments": '{"port": "Hull"}'},
        {"type": "function_call_output", "call_id": "c", "output": "6"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    ]
    rows = [{"messages": items, "tools": [{"type": "function"} | tool for tool in TOOLS], "parallel_tool_calls": False}]
    keys = "data.chat_template=qwen2.5", "data.max_length=2000"
    assert seen(rows, *keys) == seen([openai("", [said[0] | {"beside": "", "thought": "", "trained": True}])], *keys)


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "assistant", "content": "a", "loss_scale": 2}, "loss_scale should be 0, 1"),
        ({"role": "assistant", "content": [{"type": "image"}]}, "only text"),
        ({"from": "function_call", "value": "call the tide"}, "messages[1].value should hold JSON"),
    ],
)
def test_a_turn_that_cannot_be_trained_as_it_says_is_named(seen, turn, cause):
    assert cause in refusal(
        "bad-row", seen, [{"messages": [{"role": "user", "content": "q"}, turn]}], "data.chat_template=chatml"
    )
