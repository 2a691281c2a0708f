import gzip
import json
import re
import shlex
from pathlib import Path
from urllib.parse import unquote, urlparse

import jsonschema
import pytest
import yaml

from surefit.commands import plan
from surefit.commands.init import suggest
from surefit.memory_plan.footprint import Machine
from surefit.models import hardware

import aligning
import tiny
from running import invoked, metrics, train, write_rows, write_workbook

WIDE = "model.config={hidden_size: 4096, head_dim: 1024, intermediate_size: 14336, num_hidden_layers: 32}"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def proposed(*arguments):
    result = invoked("init", *arguments)
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)


@pytest.mark.slow
def test_its_config_trains_as_it_is_and_names_a_schema_that_it_fits(model):
    rows = [[f"#{row['instruction']}: \n'é' {{x}}", row["output"]] for row in tiny.orders()]
    write_workbook(Path("my: rows #1.xlsx"), Rows=[["Bestellungen"], ["Frage", "Antwort"], *rows])
    result = invoked("init", model(), "my: rows #1.xlsx", "-o", "run.yml")
    assert (result.returncode, "Frage is taken as the question" in result.stderr) == (0, True), result.stderr
    text = Path("run.yml").read_text()
    values, schema = yaml.safe_load(text), Path(unquote(urlparse(text.splitlines()[0].partition("=")[2]).path))
    jsonschema.validate(values, json.loads(schema.read_text()))
    assert len(text.splitlines()) < 30 and text.count("  # ") >= 6
    assert values["data"]["fields"] == {"source": "Frage", "target": "Antwort"}
    assert len(set(values["train"]["sample_prompts"]) & {question for question, _ in rows}) == 2
    first, *_, last = metrics(train("run.yml").output, "eval_loss")
    assert last < first - 0.3
    assert invoked("init", model(), tiny.ORDERS, "-o", "run.yml").returncode == 2
    assert Path("run.yml").read_text() == text


@pytest.mark.parametrize(
    ("kind", "rows", "objective", "template"),
    [
        ("llama", aligning.pairs(), "dpo", "alpaca"),
        ("llama", [{"prompt": "a", "completion": "b", "text": "ab"}], None, "alpaca"),
        ("llama", [{"text": "one large mocha"}], None, None),
        ("t5", [{"source": "a", "target": "b"}], None, None),
    ],
)
def test_the_rows_decide_the_objective_and_the_template(model, kind, rows, objective, template):
    values = proposed(model(kind), write_rows(Path("rows.jsonl"), rows))
    assert (values.get("objective", {}).get("type"), values["data"].get("chat_template")) == (objective, template)


@pytest.mark.parametrize("name", ["FAQ v2.1.csv", "FAQ v2.1.csv.gz"])
def test_the_run_is_named_after_the_file(model, name):
    with (gzip.open if name.endswith("gz") else open)(name, "wt") as file:
        file.write("question,answer\nOpen?,Yes.\n")
    assert proposed(model(), name)["output"] == "runs/FAQ-v2-1"


@pytest.mark.parametrize(("rows", "batch_size", "epochs"), [(10, 4, 10), (100, 4, 4), (400, 8, 3)])
def test_fewer_rows_get_smaller_steps_and_more_epochs(model, rows, batch_size, epochs):
    file = write_rows(Path("rows.jsonl"), [{"question": f"{n}?", "answer": f"{n}."} for n in range(rows)])
    assert proposed(model(), file)["train"].items() >= {"batch_size": batch_size, "epochs": epochs}.items()


def test_overrides_win(model):
    values = proposed(model(), tiny.ORDERS, "adapter=null", "train.steps=5", f"data.eval={tiny.ORDERS}")
    assert "adapter" not in values and "lr" not in values["optimizer"]
    assert (values["train"]["steps"], "epochs" in values["train"], "eval_share" in values["data"]) == (5, False, False)


def test_a_model_that_is_too_large_is_quantized_or_refused(model, monkeypatch):
    for owner in (hardware, plan):
        monkeypatch.setattr(owner, "host_memory", lambda: memory)
    memory = 128e9
    assert "quantize" not in proposed(model(), tiny.ORDERS, WIDE)["model"]
    memory = 48e9
    assert proposed(model(), tiny.ORDERS, WIDE)["model"]["quantize"] == "nf4"
    memory = 8e9
    assert "error[will-not-fit]" in invoked("init", model(), tiny.ORDERS, WIDE).stderr


def test_offloading_is_chosen_only_where_nothing_else_fits_the_gpu(model, monkeypatch):
    monkeypatch.setattr(plan, "_machine", lambda *_: ("cuda", Machine(1, 1, memory, 512 * 10**9)))
    in_full = [model(), tiny.ORDERS, WIDE, "adapter=null", "train.precision=bf16"]
    memory = 200 * 10**9
    assert "parallel" not in proposed(*in_full)
    memory = 24 * 10**9
    assert proposed(*in_full)["parallel"]["offload"] != "none"


def table(header, *rows):
    """Twelve rows, in which {n} is the row's number, and the given rows take turns."""
    Path("rows.csv").write_text("\n".join([header, *(rows[n % len(rows)].format(n=n) for n in range(12))]).lstrip())
    return "rows.csv"


def first_example(model, file, *overrides):
    result = invoked("init", model, file, *overrides, "-o", "run.yml")
    assert result.returncode == 0, result.stderr
    return invoked("data", "run.yml", "data.eval_share=null", "train.eval_every=null", "--limit", 1).stdout


TAP, FUSE = "The tap in room {n} drips all night.", "The fuse in room {n} has blown again."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "rows", "question", "answer"),
    [
        ("text,topic", [f"{TAP},water", f"{FUSE},power"], "The tap in room 0 drips all night.", "water"),
        ("text,label", [f"{TAP},1", f"{FUSE},0"], "The tap in room 0 drips all night.", "1"),
        ("Kategorie,Meldung", [f"water,{TAP}", f"power,{FUSE}"], "The tap in room 0 drips all night.", "water"),
        ("", [f"water,{TAP}", f"power,{FUSE}"], "The tap in room 0 drips all night.", "water"),
        ("label,label_text,text", [f"1,water,{TAP}", f"0,power,{FUSE}"], "The tap in room 0 drips all night.", "water"),
        (
            "ticket_id,subject,body,queue,agent,minutes",
            [f"{{n}},Tap {{n}},{TAP},water,ann,{{n}}", f"{{n}},Fuse {{n}},{FUSE},power,bo{{n}},7"],
            "subject: Tap 0\nbody: The tap in room 0 drips all night.",
            "water",
        ),
        (
            "Message,Channel",
            [f"{TAP},email", f"{FUSE},phone", f"{FUSE},text"],
            "The tap in room 0 drips all night.",
            "email",
        ),
        (
            "source,headline,target",
            [f"CNN,{TAP},water", f"BBC,{FUSE},power"],
            "The tap in room 0 drips all night.",
            "water",
        ),
        (
            "user,comment,reply",
            [f"u{{n}},{TAP},We come on day {{n}}."],
            "The tap in room 0 drips all night.",
            "We come on day 0.",
        ),
        ("en,id", ["the tap in room {n},keran di kamar {n}"], "the tap in room 0", "keran di kamar 0"),
        (
            "db_id,query,question",
            ["inn,SELECT {n} FROM rooms,Which room is {n}?"],
            "Which room is 0?",
            "SELECT 0 FROM rooms",
        ),
        (
            "prompt,response_a,response_b,winner",
            [f"Why {{n}}?,{TAP},{FUSE},a", f"How {{n}}?,{FUSE},{TAP},b"],
            "prompt: Why 0?\nresponse_a: The tap in room 0 drips all night.\n"
            "response_b: The fuse in room 0 has blown again.",
            "a",
        ),
        ("text,summary", [f"{TAP},Tap {{n}}."], "The tap in room 0 drips all night.", "Tap 0."),
        ("Answer,Query", ["Yes {n}.,Open on day {n}?"], "Open on day 0?", "Yes 0."),
        (",Frage,Antwort", ["{n},Offen am {n}.?,Ja am {n}."], "Offen am 0.?", "Ja am 0."),
        ("FAQ, March;\nFrage;Antwort", ["Offen, am {n}.?;Ja {n}"], "Offen, am 0.?", "Ja 0"),
        ("Kundenfragen,März 2026\nFrage,Antwort", ["Offen am {n}.?,Ja am {n}."], "Offen am 0.?", "Ja am 0."),
        (
            "question,context,answer,category",
            ["Open {n}?,We open at {n}.,At {n}.,hours"],
            "Open 0?\n\nWe open at 0.",
            "At 0.",
        ),
        ("question,A,B,answer", ["Which {n}?,tea,milk,A"], "Which 0?\n\nA: tea\nB: milk", "A"),
        ("question,shop,answer", ["Open?,north,At nine.", "Open?,south,At ten."], "Open?\n\nshop: north", "At nine."),
    ],
)
def test_the_task_that_a_table_holds(chat_model, header, rows, question, answer):
    assert f"<s>user: {question}</s><s>assistant:⟦ {answer}</s>⟧" in first_example(chat_model(), table(header, *rows))


@pytest.mark.parametrize("header", ["text,url", "content,id", "text,title"])
def test_text_with_nothing_to_write_from_it_stays_text(chat_model, header):
    assert "⟦<s>The tap in room 0 drips all night.</s>⟧" in first_example(chat_model(), table(header, TAP + ",x{n}"))


@pytest.mark.parametrize(
    ("header", "rows", "objective"),
    [
        ("prompt,completion,label", ["Open {n}?,Yes.,true", "Open {n}?,No.,false"], {"type": "dpo", "loss": "kto"}),
        ("text,score", [TAP + ",0.{n}1"], {"type": "reward"}),
        ("prompt,completion,score", ["Open {n}?,Yes {n}.,4.{n}"], None),
    ],
)
def test_scores_decide_the_objective(model, header, rows, objective):
    assert proposed(model(), table(header, *rows)).get("objective") == objective


def test_three_texts_are_not_guessed_and_the_hint_can_be_typed(model):
    file = table("ID,Die Frage's: 1,Antwort,Rest", "{n},Ist am Tag {n} denn offen?,Ja am Tag {n} ist offen.,x {n}")
    result = invoked("init", model(), file)
    assert (result.returncode, result.stdout) == (2, "")
    (typed,) = shlex.split(re.search("as in (.*)", result.stderr)[1])
    assert list(proposed(model(), file, typed)["data"]["fields"].values()) == ["Die Frage's: 1", "Antwort"]


def test_labels_are_found_in_a_file_that_is_sorted_by_them(model, monkeypatch):
    monkeypatch.setattr(suggest, "ROWS_PROFILED", 120)
    rows = [{"text": TAP.format(n=n), "wing": "north" if n < 150 else "south"} for n in range(300)]
    assert proposed(model(), write_rows(Path("rows.jsonl"), rows))["data"]["fields"]["target"] == "wing"


def test_labels_alone_are_no_text(model):
    assert "no column holds a question" in invoked("init", model(), table("Message,Team", ",water", ",power")).stderr


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("text,dump,language_score", [TAP + ",CC-1,0.{n}1", FUSE + ",CC-2,0.{n}2"]),
        (
            "question,opa,opb,cop,topic_name",
            ["Which is {n}?,tap {n},fuse {n},0,water", "Is it {n}?,a {n},b {n},1,power", "Is {n} it?,a,b,1,water"],
        ),
    ],
)
def test_a_score_or_a_topic_is_not_taken_for_the_answer_unasked(model, header, rows):
    assert "do not say which" in invoked("init", model(), table(header, *rows)).stderr


def test_a_column_whose_part_is_not_plain_is_asked_about(model):
    result = invoked("init", model(), table("question,answer,tone", "Open {n}?,Yes {n}.,warm", "Shut {n}?,No.,cold"))
    assert (result.returncode, "error[unused-column]" in result.stderr) == (2, True)


def test_a_few_unusable_rows_are_named_and_dropped_and_many_stop(model):
    rows = [{"question": f"{n}?", "answer": "" if n == 70 else f"{n}."} for n in range(100)]
    result = invoked("init", model(), write_rows(Path("rows.jsonl"), rows))
    assert yaml.safe_load(result.stdout)["data"]["bad_rows"] == "drop"
    assert "rows.jsonl line 71: answer is empty" in result.stderr
    result = invoked("init", model(), write_rows(Path("rows.jsonl"), rows + rows[70:71] * 20))
    assert (result.returncode, "21 of the 120 rows" in result.stderr) == (2, True)


def test_a_book_is_cut_into_examples_of_the_usual_length(model):
    Path("book.txt").write_text("one latte and\n" * 12_000)
    data = proposed(model(max_position_embeddings=8192), "book.txt")["data"]
    assert data.keys() == {"train", "max_length", "eval_share"} and data["max_length"] == 2048


def test_a_few_far_longer_rows_do_not_set_the_length(model):
    rows = [{"question": f"{n}?", "answer": "~" * (1 if n else 5000)} for n in range(200)]
    data = proposed(model(max_position_embeddings=8192), write_rows(Path("rows.jsonl"), rows))["data"]
    assert data["max_length"] == 2048
