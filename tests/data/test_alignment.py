"""Rows that are judged or answered: pairs, scores and prompts."""

import json

import pytest

from surefit.checks.data import check_data
from surefit.core.reporter import Reporter

from running import SHARED, Heard, needs_shared, prepared, refusal, write_rows

DPO, REWARD = "objective.type=dpo", "objective.type=reward"
GRPO = "objective={type: grpo, max_new_tokens: 8, rewards: {function: format}}"
CHATML = "data.chat_template=chatml"


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def read(config, tmp_path):
    def examples(rows, *overrides, heard=None):
        source = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
        return list(prepared(config | {"data": {"train": source}}, *overrides, heard=heard).corpus.in_file_order())

    return examples


ASKED = turns("a latte", "what size", "large")
TRANSCRIPT = "\n\nHuman: a latte\n\nAssistant: what size\n\nHuman: large\n\nAssistant:"
YES, NO = turns("", "yes")[1], turns("", "no")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": [YES], "rejected": [NO]},
        {"messages": ASKED, "chosen": YES, "rejected": NO},
        {"messages": [*ASKED, YES], "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {"prompt": ASKED, "chosen": [ASKED[2], YES], "rejected": [ASKED[2], NO]},
        {"prompt": ASKED[:2], "chosen": [ASKED[2], YES], "rejected": [ASKED[2], NO]},
        {"chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {"chosen_messages": [*ASKED, YES], "rejected_messages": [*ASKED, NO]},
        {"messages": [*ASKED, YES], "rejected_response": "no"},
        {"messages": [*ASKED, YES], "rejected_response": [NO]},
        {"messages": [*ASKED, YES], "rejected_messages": [*ASKED, NO]},
        {"input": {"messages": ASKED, "tools": []}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"query": "large", "history": [["a latte", "what size"]], "response": "yes", "rejected_response": "no"},
        {"prompt": json.dumps(ASKED), "chosen": str([YES]), "rejected": json.dumps(NO)},
        {"prompt": TRANSCRIPT, "chosen": " yes", "rejected": " no"},
        {"chosen": TRANSCRIPT + " yes", "rejected": TRANSCRIPT + " no"},
        {"prompt": "a latte", "messages": [*ASKED, YES], "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]}
        | {"prompt_id": "0f", "score_chosen": 8.0, "score_rejected": 3.0},
        {"prompt": "a latte", "chosen": [*ASKED, YES], "rejected": [*ASKED, NO]},
        {
            "conversations": [
                {"from": ("human", "gpt")[at % 2], "value": it["content"]} for at, it in enumerate(ASKED)
            ],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
)
def test_every_way_to_write_a_pair_of_conversations(read, seen, row):
    usual = {"Prompt": ASKED, "Chosen": "yes", "Rejected": "no"}
    assert read([row], DPO, CHATML)[0].key == read([usual], DPO, CHATML)[0].key
    (text,) = seen([row], DPO, CHATML)
    assert text.count("⟦") == 1 and "⟦yes<|im_end|>⟧" in text


def test_whole_texts_are_split_where_the_last_answer_begins(read):
    prompt = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: tea?\n\nAssistant:"
    split = {"prompt": prompt, "chosen": " It is hot", "rejected": " It is not"}
    whole = {side: prompt + split[side] for side in ("chosen", "rejected")}
    assert read([whole], DPO)[0].key == read([split], DPO)[0].key


def test_answers_that_contradict_repeat_or_lack_their_prompt(read):
    row, heard = {"prompt": turns("tea"), "chosen": turns("milk", "yes"), "rejected": turns("milk", "no")}, Heard()
    assert "a different question" in refusal("bad-row", read, [row], DPO, CHATML)
    assert "not among the turns" in refusal("bad-row", read, [row | {"prompt": "tea"}], DPO, CHATML)
    (repeated,) = read([{"prompt": "a tea?", "chosen": "a tea? yes", "rejected": "a tea? no"}], DPO, heard=heard)
    assert repeated.key == read([{"prompt": "a tea?", "chosen": " yes", "rejected": " no"}], DPO)[0].key
    assert heard.warnings == []
    asked = [{"ask": "a tea?", "chosen": "yes", "rejected": "no"}]
    assert '{"prompt": "ask"}' in refusal("unused-column", read, asked, DPO)


@pytest.mark.parametrize("labels", [1, 2])
def test_rows_that_all_have_one_score(config, tmp_path, labels):
    rows, heard = [{"text": f"order {n}", "label": n % labels} for n in range(40)], Heard()
    ready = prepared(config, f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", REWARD)
    check_data(ready.corpus, ready.vocabulary, Reporter([], heard))
    assert ["a score of 0" in warning for warning in heard.warnings] == [True] * (labels == 1)


def test_scores_and_verdicts(read, tmp_path):
    (tmp_path / "rated.csv").write_text("prompt,completion,label\na, b,TRUE\na, c,false\na, d,2.5\n")
    assert [each.score for each in read(tmp_path / "rated.csv", REWARD)] == [1, 0, 2.5]
    text = refusal("bad-row", read, tmp_path / "rated.csv", "objective={type: dpo, loss: kto}")
    assert "line 4" in text and "true or false" in text
    assert "'good'" in refusal("bad-row", read, [{"text": "a", "score": "good"}], REWARD)


def test_a_prompt_keeps_its_columns_and_leaves_out_an_answer(read, seen):
    heard = Heard()
    (prompt,) = read([{"messages": turns("a latte", "yes"), "answer": 7}], GRPO, CHATML, heard=heard)
    assert (prompt.prompt, prompt.columns["answer"]) == (turns("a latte"), 7)
    assert seen([{"question": "a latte"}], GRPO, CHATML)[0].endswith("a latte<|im_end|>\n<|im_start|>assistant\n")
    assert "left off the prompt" in "".join(heard.warnings)


def test_a_long_prompt_keeps_its_start_token_and_its_end(seen):
    assert seen([{"prompt": "~" * 30 + "^|"}], GRPO, "data.max_length=5") == ["<s>~~^|"]


def test_a_pair_that_is_cut_before_its_answers_differ_is_counted(read):
    rows, heard = [{"prompt": f"{n}", "chosen": "~" * n + "^", "rejected": "~" * n + "|"} for n in (1, 2, 30)], Heard()
    assert len(read(rows, DPO, "data.max_length=12", "data.overlong=truncate", heard=heard)) == 2
    assert [warning for warning in heard.warnings if "same" in warning and "line 3" in warning]


def test_rows_for_another_objective_say_which(read):
    assert "set objective.type to dpo" in refusal(
        "unknown-format", read, [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    )
    assert "chosen and rejected" in refusal("unknown-format", read, [{"prompt": "a", "completion": "b"}], DPO)


@needs_shared
@pytest.mark.parametrize(
    ("file", "objective"), [("preference/hh", DPO), ("preference/polite", REWARD), ("imdb/", REWARD), ("gsm8k/", GRPO)]
)
def test_real_files_lose_no_row(read, model, file, objective):
    path = SHARED / f"{file}{'_' * file[-1].isalpha()}test.jsonl"
    examples = read(path, objective, f"model.name={model(max_position_embeddings=8192)}")
    assert len(examples) == len(path.read_bytes().splitlines())
