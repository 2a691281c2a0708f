"""`surefit generate --input`."""

import json
import shutil
from datetime import datetime

import openpyxl
import pyarrow as pa
import pytest
import tickets
from pyarrow import parquet

from surefit.commands import predict, prediction_log
from surefit.commands.generate import Generator, Sampling
from surefit.commands.predict import FileOptions, predict_file
from surefit.core.events import Working
from surefit.training.trained_model import TrainedModel

from running import Heard, invoked, prepared, train, write_rows, write_workbook

ODD = ["=1+1", 'a "quote", a comma\nand a line', "007", "größer 東京", ""]
TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A latte?"}]
ANSWER = [{"role": "assistant", "content": "Yes."}]


def predicted(run, file, output, *options):
    result = invoked("generate", run, "--input", file, "--output", output, *options)
    assert result.returncode == 0, result.stderr
    return result.stderr


def read(path):
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path, data_only=True).active.values
        return [{name: value or "" for name, value in zip(names, row, strict=True)} for row in rows]
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    return tickets.read_csv(path) if path.suffix == ".csv" else list(map(json.loads, path.read_bytes().splitlines()))


@pytest.mark.parametrize(
    ("given", "written"), [("csv", "csv"), ("xlsx", "jsonl"), ("jsonl", "xlsx"), ("csv", "parquet"), ("csv", "json")]
)
def test_every_row_keeps_its_columns_and_gets_its_label(router, tmp_path, given, written):
    rows = [row | {"note": ODD[at % len(ODD)]} for at, row in enumerate(tickets.unlabelled(20))]
    file = tmp_path / f"in.{given}"
    if given == "xlsx":
        rows = [row | {"note": "none"} for row in rows]
        write_workbook(file, sheet=[list(rows[0]), *(list(row.values()) for row in rows)])
    else:
        (tickets.write_csv if given == "csv" else write_rows)(file, rows)
    predicted(router, file, output := tmp_path / "new" / f"out.{written}")
    labels = [row["category"] for row in tickets.rows(20, seed=1)]
    assert read(output) == [row | {"prediction": label} for row, label in zip(rows, labels, strict=True)]
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize(
    ("asked", "answer", "settings"),
    [
        ({"instruction": "Order.", "input": "A latte"}, {"output": "Yes."}, {}),
        ({"instruction": "Order.", "system": "Be brief."}, {"output": "Yes."}, {"chat_template": "chatml"}),
        ({"question": "A latte?", "context": "It is hot."}, {"answer": "Yes."}, {}),
        ({"prompt": "A latte?"}, {"completion": "Yes."}, {}),
        ({"en": "A latte?"}, {"de": "Ja."}, {"fields": {"source": "en", "target": "de"}}),
        (
            {"title": "Hot", "body": "A latte"},
            {"label": "yes"},
            {"prompt": "{title}: {body}\nLabel:", "fields": {"target": "label"}},
        ),
        ({"messages": TURNS}, {"messages": TURNS + ANSWER}, {"chat_template": "chatml"}),
    ],
)
def test_a_row_is_asked_in_the_tokens_that_training_gave_it(
    config, chat_model, tmp_path, monkeypatch, has_template, asked, answer, settings
):
    config["data"] = {"train": write_rows(tmp_path / "train.jsonl", [asked | answer] * 4), **settings}
    config["model"] |= {"name": chat_model()} if has_template else {}
    example, seen = prepared(config).corpus.steps.examples(1)[0], []
    run = train(config, "train.steps=1", "checks.rehearsal=false").output
    answer_many = Generator.answer_many
    monkeypatch.setattr(Generator, "answer_many", lambda self, own: seen.extend(own.values()) or answer_many(self, own))
    predicted(
        run, write_rows(tmp_path / "in.jsonl", [asked, asked | answer]), tmp_path / "out.jsonl", "--max-new-tokens=1"
    )
    assert [each.input_ids.tolist() for each in seen] == [
        example.input_ids[: (example.labels != -100).argmax()].tolist()
    ] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "adapter"), [("llama", "{rank: 4}"), ("t5", "null"), ("gpt2", "{type: prompt}"), ("lfm2", "null")]
)
def test_a_file_gets_the_answers_of_one_prompt_at_a_time(config, model, tmp_path, kind, adapter):
    run = train(config, f"model.name={model(kind)}", f"adapter={adapter}", "train.steps=1").output
    rows = [{"instruction": row["text"][: 5 + at]} for at, row in enumerate(tickets.rows(20))]
    predicted(run, write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", "--max-new-tokens=5")
    alone = Generator(TrainedModel.find(str(run), False), Sampling(5), Heard())
    assert [row["prediction"] for row in read(tmp_path / "out.jsonl")] == [
        alone.answer(row["instruction"]) for row in rows
    ]


def test_a_system_prompt_opens_every_row_that_has_none(chat_model, router, tmp_path):
    file = write_rows(tmp_path / "in.jsonl", [{"messages": TURNS[1:]}, {"messages": TURNS}])
    for name, options in {"with": ["--system=Be brief."], "without": []}.items():
        predicted(chat_model(), file, tmp_path / f"{name}.jsonl", "--max-new-tokens=8", *options)
    first, second, third, fourth = (
        row["prediction"] for name in ("with", "without") for row in read(tmp_path / f"{name}.jsonl")
    )
    assert first == second == fourth != third
    assert "no place for a system prompt" in invoked("generate", router, "--prompt=a", "--system=b").stderr


@pytest.mark.parametrize("stop_at", [1, 2, 5])
def test_an_interrupted_file_resumes_to_the_same_samples(model, tmp_path, monkeypatch, stop_at):
    for module in (predict, prediction_log):
        monkeypatch.setattr(module, "CHUNK_ROWS", 8)
    monkeypatch.setattr("surefit.models.answerer.MAX_ROWS", 3)
    file = tickets.write_csv(tmp_path / "in.csv", tickets.unlabelled(20))
    trained, sampling, batches = TrainedModel.find(model(), False), Sampling(4, 1.0, 7), []

    def interrupt(event):
        batches.extend([event] * (isinstance(event, Working) and event.phase == "predicting"))
        if len(batches) > stop_at:
            raise KeyboardInterrupt

    predict_file(trained, FileOptions(file, tmp_path / "whole.csv"), sampling, None, Heard())
    with pytest.raises(KeyboardInterrupt):
        predict_file(trained, options := FileOptions(file, tmp_path / "out" / "resumed.csv"), sampling, None, interrupt)
    (log,) = options.output.parent.iterdir()
    log.write_bytes(log.read_bytes() + b'[19, "cut of')
    copy = shutil.copytree(options.output.parent, tmp_path / "copy")
    predict_file(trained, options, sampling, None, heard := Heard())
    assert f"resuming: {batches[-1].done} of the 20 rows" in heard.notes
    assert options.output.read_bytes() == (tmp_path / "whole.csv").read_bytes()
    predict_file(trained, FileOptions(file, copy / "resumed.csv"), Sampling(4), None, heard := Heard())
    assert "the predictions start again" in heard.notes


def test_a_row_that_cannot_be_answered_is_kept_and_named(router, tmp_path):
    rows = tickets.unlabelled(4)
    rows[1]["text"], rows[2]["text"] = "", "latte " * 400
    said = predicted(router, tickets.write_csv(tmp_path / "in.csv", rows), tmp_path / "out.csv")
    assert [bool(row["prediction"]) for row in read(tmp_path / "out.csv")] == [True, False, False, True]
    assert "2 of the 4 rows could not be answered" in said and "in.csv line 4: the prompt has" in said


@pytest.mark.parametrize(
    ("row", "output", "options", "says"),
    [
        ({"text": "a"}, "in.csv", [], "already exists"),
        ({"text": "a"}, "out.docx", [], "end its name in one of"),
        ({"text": "a", "Prediction": "b"}, "out.csv", [], "--column"),
        ({"title": "a b", "summary": "c d"}, "out.csv", [], "cannot tell which column"),
        ({"id": "1", "customer": "Ann Lee"}, "out.csv", [], "data.fields"),
        ({"id": "1", "body": "a b"}, "out.csv", ["data.fields.source=bdy"], "expected: bdy"),
        ({"text": "a"}, "out.csv", ["train.steps=1"], "has no effect on predictions"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(router, tmp_path, row, output, options, says):
    file = tickets.write_csv(tmp_path / "in.csv", [row])
    result = invoked("generate", router, "--input", file, "-o", tmp_path / output, *options)
    assert (result.returncode, [path.name for path in tmp_path.iterdir()]) == (2, ["in.csv"])
    assert says in result.stderr


def test_the_prompts_column_may_have_another_name(router, tmp_path):
    rows = [{"title": "a mocha", "body": row["text"]} for row in tickets.rows(3)]
    predicted(
        router,
        tickets.write_csv(tmp_path / "in.csv", rows),
        tmp_path / "out.csv",
        "data.fields.source=body",
        "--column=label",
    )
    assert [row["label"] for row in read(tmp_path / "out.csv")] == [row["category"] for row in tickets.rows(3)]


def test_only_the_columns_that_training_read_are_shown_to_the_model(router, tmp_path):
    extras = {"system": "mocha", "document": "a mocha", "history": "none", "prompt": "a window"}
    file = tickets.write_csv(tmp_path / "in.csv", [row | extras for row in tickets.rows(8)])
    assert "the prompt comes from: text\n" in predicted(router, file, tmp_path / "out.csv")
    assert all(row["prediction"] == row["category"] for row in read(tmp_path / "out.csv"))


@pytest.mark.slow
def test_a_column_that_every_training_prompt_had_is_needed(config, tmp_path):
    config["data"]["train"] = write_rows(tmp_path / "a.jsonl", [{"question": "a", "passage": "b", "answer": "c"}] * 4)
    run, options = train(config, "train.steps=1").output, ["--max-new-tokens=1"]
    lacking = write_rows(tmp_path / "in.jsonl", [{"question": "a"}])
    assert "had its passage" in invoked("generate", run, "--input", lacking, "-o", tmp_path / "out.csv").stderr
    predicted(run, lacking, tmp_path / "out.csv", "data.ignore=passage", *options)
    renamed = write_rows(tmp_path / "in.jsonl", [{"prompt": "a", "context": "b", "system": "c"}])
    assert "from: prompt, context\n" in predicted(run, renamed, tmp_path / "out.json", *options)


def test_a_workbook_keeps_its_sheets_numbers_and_formats(router, tmp_path):
    (row,), day = tickets.rows(1), datetime(2026, 1, 5, 13, 4, 5)
    cells = [7, row["text"], (1234.5678, "$#,##0.00"), (day, "yyyy-mm-dd"), True]
    sheet = [["Tickets of January"], [], ["id", "text", "price", "date", "open"], cells, [], cells]
    file = write_workbook(tmp_path / "in.xlsx", Notes=[["kept"]], Tickets=sheet)
    assert "sheet Notes has no known columns" in predicted(router, file, tmp_path / "out.xlsx")
    book, expected = (
        openpyxl.load_workbook(tmp_path / "out.xlsx"),
        (7, row["text"], 1234.5678, day, True, row["category"]),
    )
    _, _, header, first, _, second = book["Tickets"].values
    assert (header[-1], first, second) == ("prediction", expected, expected)
    assert (book["Notes"]["A1"].value, book["Tickets"]["C4"].number_format) == ("kept", "$#,##0.00")


def test_parquet_keeps_its_types_and_csv_its_separator_and_mark(router, tmp_path):
    (row,) = tickets.rows(1)
    table = pa.table({"text": [row["text"]], "n": pa.array([1], pa.int8()), "cost": [float("nan")]})
    parquet.write_table(table, tmp_path / "in.parquet")
    (tmp_path / "in.csv").write_text(f"id;text\n1,5;{row['text']}\n", encoding="utf-8-sig")
    for given, written in (("parquet", "parquet"), ("parquet", "jsonl"), ("csv", "csv")):
        predicted(router, tmp_path / f"in.{given}", tmp_path / f"out.{written}")
    assert parquet.read_schema(tmp_path / "out.parquet").types == [*table.schema.types, pa.string()]
    assert read(tmp_path / "out.jsonl")[0]["cost"] is None
    assert (tmp_path / "out.csv").read_text(
        "utf-8"
    ) == f"\ufeffid;text;prediction\n1,5;{row['text']};{row['category']}\n"
