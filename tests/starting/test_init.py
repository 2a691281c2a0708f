import gzip
import json
import re
import shlex
from pathlib import Path
from urllib.parse import unquote, urlparse

import jsonschema
import pytest
import yaml

from surefit.models import hardware
from surefit.planning.memory import Machine
from surefit.training import surveying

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
    for owner in (hardware, surveying):
        monkeypatch.setattr(owner, "host_memory", lambda: memory)
    memory = 128e9
    assert "quantize" not in proposed(model(), tiny.ORDERS, WIDE)["model"]
    memory = 48e9
    assert proposed(model(), tiny.ORDERS, WIDE)["model"]["quantize"] == "nf4"
    memory = 8e9
    assert "error[will-not-fit]" in invoked("init", model(), tiny.ORDERS, WIDE).stderr


def test_offloading_is_chosen_only_where_nothing_else_fits_the_gpu(model, monkeypatch):
    monkeypatch.setattr(surveying, "_machine", lambda *_: ("cuda", Machine(1, 1, memory, 512 * 10**9)))
    in_full = [model(), tiny.ORDERS, WIDE, "adapter=null", "train.precision=bf16"]
    memory = 200 * 10**9
    assert "parallel" not in proposed(*in_full)
    memory = 24 * 10**9
    assert proposed(*in_full)["parallel"]["offload"] != "none"


@pytest.mark.parametrize(
    ("header", "row", "fields", "objective", "warning"),
    [
        ("prompt,label", "Where is it?,shipping", "prompt label", None, "prompt is taken as the question"),
        ("text,summary", "A long text.,Short.", "text summary", None, "text is taken as the question"),
        ("Answer,Query", "Yes.,Open?", "Query Answer", None, "Query is taken as the question"),
        (",Frage,Antwort", "0,Offen?,Ja.", "Frage Antwort", None, "not used: unnamed column 1"),
        ("FAQ, March;\nFrage;Antwort", "Offen, heute?;Ja", "Frage Antwort", None, "Frage is taken"),
        ("question,label", "Open?,1", "", "reward", "label is taken as a score"),
        ("text,url", "A long text.,a.example", "", None, "only the column text is trained on"),
    ],
)
def test_a_doubt_about_the_columns_is_told(model, header, row, fields, objective, warning):
    Path("rows.csv").write_text(f"{header}\n{row}\n")
    result = invoked("init", model(), "rows.csv")
    assert result.returncode == 0, result.stderr
    values = yaml.safe_load(result.stdout)
    assert list(values["data"].get("fields", {}).values()) == fields.split()
    assert values.get("objective", {}).get("type") == objective
    assert warning in result.stderr and "no rows are held out" in result.stderr


@pytest.mark.parametrize("header", ["ID,Die Frage's: 1,Antwort", "Rating,Question,Reply"])
def test_three_columns_are_not_guessed_and_the_hint_can_be_typed(model, header):
    Path("rows.csv").write_text(f"{header}\n1,Offen?,Ja.\n")
    result = invoked("init", model(), "rows.csv")
    assert (result.returncode, result.stdout) == (2, "")
    (typed,) = shlex.split(re.search("as in (.*)", result.stderr)[1])
    assert list(proposed(model(), "rows.csv", typed)["data"]["fields"].values()) == header.split(",")[1:]


def test_a_few_long_lines_do_not_set_the_length(model):
    Path("book.txt").write_text("one latte\n" * 200 + "latte " * 3000)
    assert invoked("init", model(max_position_embeddings=8192), "book.txt", "-o", "new/run.yml").returncode == 0
    data = yaml.safe_load(Path("new/run.yml").read_text())["data"]
    assert (data["max_length"], data["overlong"], data["eval_share"]) == (2048, "split", 20)
