"""Beside axolotl itself, installed apart in the folder that AXOLOTL names."""

import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import transformers
import yaml

from surefit.commands.load_config import read_config
from surefit.compat.axolotl import keys, prompts
from surefit.compat.key_rules import rule_for

import tiny
from running import SHARED, Heard, needs_shared, prepared, write_rows

pytestmark = [
    needs_shared,
    pytest.mark.pretrained,
    pytest.mark.skipif("AXOLOTL" not in os.environ, reason="no axolotl"),
]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALPACA, OPENAI, SHAREGPT, TOOLS = "alpaca/test", "chat/openai_test", "chat/sharegpt_test", "chat/tools_openai_test"
CHAT, FROM_VALUE = {"type": "chat_template"}, {"message_property_mappings": {"role": "from", "content": "value"}}
CUSTOM = {
    "system_prompt": "Be {brief}.",
    "system_format": "<<{system}>> ",
    "field_instruction": "question",
    "field_output": "answer",
    "format": "[{input}] {instruction} -> ",
    "no_input_format": "{{Q}} {instruction} ->",
}
# Each template with the tokens that it writes, the one that ends a turn first.
FAMILIES = {
    "chatml": "<|im_end|> <|im_start|>",
    "alpaca": "</s>",
    "llama3": "<|eot_id|> <|start_header_id|> <|end_header_id|>",
    "gemma3": "<end_of_turn> <start_of_turn>",
    "cohere": "<|END_OF_TURN_TOKEN|> <|START_OF_TURN_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|> <|SYSTEM_TOKEN|>",
    "phi_3": "<|end|> <|user|> <|assistant|> <|system|>",
    "phi_35": "<|end|> <|user|> <|assistant|> <|system|>",
    "qwen_25": "<|im_end|> <|im_start|>",
    "qwen3": "<|im_end|> <|im_start|> <think> </think>",
    "qwen3_5": "<|im_end|> <|im_start|> <think> </think> <tool_call>",
    "pixtral": "</s> [INST] [/INST]",
    "deepseek_v2": "</s> <\uff5cUser\uff5c> <\uff5cAssistant\uff5c>",
    "exaone": "[|endofturn|] [|user|] [|assistant|] [|system|]",
    "mistral_v1": "</s>",
    "mistral_v2v3": "</s> [INST] [/INST]",
    "mistral_v3_tekken": "</s> [INST] [/INST]",
}


def family(name, rows, **more):
    tokens = FAMILIES[name].split()
    return "pieces", rows, CHAT, {"chat_template": name, "tokens": tokens, "eot_tokens": tokens[:1]} | more


# By name: the tokenizer, the rows, the dataset's keys, and the job's.
JOBS = {
    **{f"alpaca-{kind}": (kind, ALPACA, {"type": "alpaca"}, {"sequence_len": 512}) for kind in ("smol", "pieces")},
    **{
        f"completion-{kind}": (kind, "imdb/test", {"type": "completion"}, {"sequence_len": 128})
        for kind in ("smol", "pieces")
    },
    "alpaca-inputs": ("smol", ALPACA, {"type": "alpaca"}, {"train_on_inputs": True}),
    "alpaca-cut": ("smol", ALPACA, {"type": "alpaca"}, {"excess_length_strategy": "truncate", "sequence_len": 96}),
    "custom": ("pieces", "gsm8k/test", {"type": CUSTOM}, {}),
    "custom-no-input": (
        "pieces",
        "crowded",
        {"type": dict.fromkeys(("format", "no_input_format"), "Q {instruction} A")},
        {},
    ),
    "segments": ("pieces", "segments", {"type": "input_output"}, {}),
    "chat": ("smol", OPENAI, CHAT, {}),
    "chat-sharegpt": (
        "smol",
        SHAREGPT,
        CHAT | FROM_VALUE | {"field_messages": "conversations"},
        {"chat_template": "chatml"},
    ),
    "chat-inputs": ("smol", "system", CHAT, {"train_on_inputs": True}),
    "chat-roles": ("smol", "system", CHAT | {"roles_to_train": ["gpt", "user"]}, {}),
    "chat-no-system": ("smol", "system", CHAT | {"drop_system_message": True}, {"chat_template": "chatml"}),
    **{f"chat-ends-{ends}": ("smol", "system", CHAT | {"train_on_eos": ends}, {}) for ends in ("last", "all")},
    **{
        f"template-{name}": family(
            name, OPENAI if name in ("mistral_v2v3", "mistral_v3_tekken", "pixtral") else "system"
        )
        for name in FAMILIES
    },
    "template-qwen3-no-thinking": family("qwen3", "system", chat_template_kwargs={"enable_thinking": False}),
    **{f"template-{name}-tools": family(name, TOOLS) for name in ("qwen_25", "qwen3_5")},
    "alpaca-other-columns": ("pieces", "crowded", {"type": "alpaca"}, {}),
    "chat-other-keys": (
        "smol",
        "crowded-turns",
        CHAT | {"description": "notes", "field_messages": "messages"},
        {"experiment": "second"},
    ),
    "chat-own-jinja": ("smol", "system", CHAT | {"chat_template_jinja": "{{ messages }}"}, {}),
    "completion-lines": ("pieces", "lines", {"type": "completion"}, {}),
    "tokens-of-both-kinds": (
        "pieces",
        "columns",
        {"type": "alpaca"},
        {"tokens": ["More."], "special_tokens": {"pad_token": "<p>", "additional_special_tokens": ["###"]}},
    ),
    **{
        f"type-{name}": ("pieces", "columns", {"type": name}, {})
        for name in prompts.INSTRUCTIONS
        if ":" not in name or name.startswith("alpaca")
    },
    **{
        f"dpo-{name}": ("pieces", "pairs", {"type": name}, {"rl": "dpo"})
        for name in ("chatml.intel", "llama3.icr", "chatml")
    },
    "dpo-bare": ("smol", "pairs", {"type": "passthrough"}, {"rl": "dpo"}),
    "dpo-custom": (
        "pieces",
        "pairs",
        {
            "type": {
                "prompt_format": "S {system} Q {prompt} A ",
                "chosen_format": "{chosen}!",
                "rejected_format": "{rejected}!",
            }
        },
        {"rl": "dpo"},
    ),
}

# What a model has to write between the generation prompt and its answer. axolotl masks it.
ALSO_SUPERVISED = {
    **{f"template-{name}": {"</think>", "\n", "\n\n"} for name in ("qwen3", "qwen3_5", "qwen3_5-tools")},
    "template-mistral_v1": {"▁"},
    "template-mistral_v2v3": {"▁"},
}


def source(name, count):
    def read(name):
        with (SHARED / f"{name}.jsonl").open() as file:
            return list(map(json.loads, islice(file, count)))

    few = tiny.orders()[:4]
    if name == "system":
        return [
            {
                "messages": [
                    {"role": "system", "content": "Help."},
                    *row["messages"][row["messages"][0]["role"] == "system" :],
                ]
            }
            for row in read(OPENAI)
        ]
    if name == "segments":
        return [
            {
                "segments": [
                    {"label": False, "text": "<s>" + r["instruction"]},
                    {"label": True, "text": r["output"] + "</s>"},
                ]
            }
            for r in few
        ]
    if name == "columns":
        return [dict(row, input=" ".join(["More."] * (n % 2)), system="Help." * (n > 1)) for n, row in enumerate(few)]
    if name == "crowded":
        more = {
            "context": "A passage.",
            "response": "No.",
            "history": [["Hi.", "Hello."]],
            "system": "Help.",
            "reasoning": "So.",
            "topic": "x",
        }
        return [row | more | {"input": "More." * (n % 2)} for n, row in enumerate(few)]
    if name == "crowded-turns":
        return [
            {"messages": [turn | {"loss": False, "mood": "calm"} for turn in row["messages"]], "conversations": "x"}
            for row in read(OPENAI)
        ]
    if name == "lines":
        return [row["instruction"] for row in few]
    if name == "pairs":
        return [
            {
                "system": "Help.",
                "prompt": r["instruction"],
                "question": "Why?",
                "input": "How?",
                "chosen": r["output"],
                "rejected": "No.",
            }
            for r in few
        ]
    return read(name)


def renamed(rows, kind):
    """Under the columns that an instruction type reads."""
    names = dict(zip(("instruction", "output", "system"), prompts.INSTRUCTIONS[kind].columns.split(), strict=False))
    return [{names.get(column, column): value for column, value in row.items()} for row in rows]


@pytest.fixture(scope="module")
def asked(request, tmp_path_factory):
    """The config files, and axolotl's answers."""
    folder = tmp_path_factory.mktemp("oracle")
    models = {kind: tiny.save("llama", folder / kind, vocab_size=49152) for kind in ("smol", "pieces")}
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(models["smol"])
    tiny.tokenizer(sentencepiece=True).save_pretrained(models["pieces"])
    files, count = {}, None if request.config.getoption("--slow") else 25
    for name, (tokenizer, data, dataset, job) in JOBS.items():
        rows = renamed(source(data, count), dataset["type"]) if data == "columns" else source(data, count)
        if data == "lines":
            (path := folder / f"{name}.txt").write_text("\n".join(rows))
        else:
            path = write_rows(folder / f"{name}.jsonl", rows)
        values = {
            "base_model": models[tokenizer],
            "datasets": [{"path": str(path)} | dataset],
            "sequence_len": 8192,
            "micro_batch_size": 1,
            "learning_rate": 1e-4,
        }
        files[name] = folder / f"{name}.yml"
        files[name].write_text(yaml.safe_dump(values | job))
    env = os.environ | {"PYTHONPATH": os.environ["AXOLOTL"], "AXOLOTL_DO_NOT_TRACK": "1", "HF_HOME": str(folder / "hf")}
    command = [
        sys.executable,
        "-P",
        Path(__file__).with_name("axolotl_oracle.py"),
        folder / "theirs.json",
        *files.values(),
    ]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return files, json.loads((folder / "theirs.json").read_text())


@pytest.mark.slow
def test_tokens_labels_and_keys(asked, subtests):
    """One test, so that axolotl is started once."""
    files, theirs = asked
    for kind, table in (("job", keys.KEYS), ("dataset", keys.DATASET), ("type", keys.CUSTOM_TYPE)):
        sections = {name.partition(".")[0] for name in table}
        assert [name for name in theirs["keys"][kind] if not rule_for(name, table) and name not in sections] == []
    for name, file in files.items():
        with subtests.test(name):
            ready = prepared(read_config(file, [], Heard(), to_run=False))
            examples, rows, tokenizer = (
                list(ready.corpus.in_file_order()),
                theirs["rows"][name],
                ready.vocabulary.tokenizer,
            )
            assert len(examples) == len(rows) > 0
            if name == "tokens-of-both-kinds":
                added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
                assert added == theirs["special"][name] and not added["More."]
            for example, row in zip(examples, rows, strict=True):
                if "chosen" in row:
                    for side, ours in zip(("chosen", "rejected"), example.sequences, strict=True):
                        assert tokenizer.decode(ours.input_ids[: -len(ours.answer)]) == tokenizer.decode(
                            tokenizer.encode(row["prompt"])
                        )
                        assert ours.answer.tolist() == tokenizer.encode(
                            row[side] + tokenizer.eos_token, add_special_tokens=False
                        )
                    continue
                assert example.input_ids.tolist() == row["input_ids"]
                labels = zip(example.labels.tolist(), row["labels"], strict=True)
                differing = [(ours, label) for ours, label in labels if ours != label]
                assert {label for _, label in differing} <= {-100}
                besides = tokenizer.convert_ids_to_tokens([ours for ours, _ in differing])
                assert set(besides) <= ALSO_SUPERVISED.get(name, set())
