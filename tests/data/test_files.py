"""The same rows, saved in every way, give the same examples; a broken file names its line."""

import gzip
import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from running import Heard, refusal, write_rows

ROWS = [
    {"prompt": 'Say "hi", twice:', "completion": "hi\nhi"},
    {"prompt": "Größe 東京:", "completion": "NA"},
    {"prompt": "Bond:", "completion": "007"},
    {"prompt": "When:", "completion": "2020-01-01"},
]
EXPECTED = [f"<s>{row['prompt']}⟦{row['completion']}</s>⟧" for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"Say ""hi"", twice:","hi\nhi"\nGröße 東京:,NA\nBond:,007\nWhen:,2020-01-01\n'


def delimited(delimiter):
    return CSV.replace(",", delimiter).replace(f"{delimiter} twice", ", twice")


SAVED = {
    "rows.jsonl": LINES.encode(),
    "windows [1].JSONL": ("\n" + LINES.replace("\n", "\n\n")).replace("\n", "\r\n").encode("utf-8-sig"),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "lines.json": LINES.encode(),
    "rows.csv": CSV.encode(),
    "excel.csv": delimited(";").replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": ("Our questions,\n,\n" + CSV.replace("prompt,completion", " Prompt ,COMPLETION") + ",\n").encode(),
    "spaced.csv": delimited("; ").encode(),
    "rows.tsv": delimited("\t").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_text_files(seen, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert seen(tmp_path / name) == EXPECTED


def test_values_stay_as_they_were_written(seen, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Price:", "completion": 1.50}')
    (tmp_path / "a.csv").write_text("prompt,completion\nPrice:, 1.50")
    assert seen([{"prompt": 1, "completion": True}]) == ["<s>1⟦true</s>⟧"]
    assert seen(tmp_path / "a.jsonl") == ["<s>Price:⟦1.50</s>⟧"]
    assert seen(tmp_path / "a.csv") == ["<s>Price:⟦ 1.50</s>⟧"]


def test_parquet(seen, tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert seen(tmp_path / "rows.parquet") == EXPECTED


def test_a_dataset_saved_to_disk(seen, tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert seen(tmp_path / "saved") == EXPECTED
    assert seen({"path": tmp_path / "saved", "split": "test"}) == EXPECTED[:1]


def test_folders_and_globs(seen, tmp_path):
    folder = tmp_path / "rows"
    folder.mkdir()
    for name, rows in {"train-0": ROWS[:2], "train-1": ROWS[2:], "test": ROWS[:1]}.items():
        write_rows(folder / f"{name}.jsonl", rows)
    assert seen(folder) == seen(folder / "train-*.jsonl") == EXPECTED
    heard = Heard()
    for name in ("README.txt", "prepare.py"):
        (folder / name).write_text("other")
    assert seen(folder, heard=heard) == EXPECTED
    assert "prepare.py" in heard.notes
    (packed := folder / "train-2.jsonl.zst").write_text("other")
    assert packed.name in refusal("ambiguous-data", seen, folder)
    assert seen({"path": folder, "files": "train-?.jsonl"}) == EXPECTED
    packed.unlink()
    (folder / "train-0.csv").write_text(CSV)
    assert "same rows twice" in refusal("ambiguous-data", seen, folder)


@pytest.mark.parametrize(
    ("unit", "documents"), [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\nc"])]
)
def test_plain_text(seen, tmp_path, unit, documents):
    (tmp_path / "book.txt").write_bytes(b"a\r\nb\r\n\r\nc\r\n")
    assert seen(tmp_path / "book.txt", f"data.text_unit={unit}") == [f"⟦<s>{text}</s>⟧" for text in documents]


BROKEN = [
    ("a.jsonl", LINES + "\n{oops\n", "bad-row", "a.jsonl line 6"),
    ("a.jsonl", LINES + '{"prompt": "x"}\n', "bad-row", "line 5, field completion"),
    ("a.jsonl", LINES + '{"prompt": "x", "completion": " "}', "bad-row", "completion is empty"),
    ("a.jsonl", LINES + '{"prompt": "x", "completion": {}}', "bad-row", "should be text"),
    ("a.jsonl", LINES + '{"prompt": "x", "completion": "\\ud83d"}', "bad-row", "half of a character"),
    ("a.jsonl", LINES + '{"prompt": "x", "prompt": "y"}', "bad-row", "given twice"),
    ("a.jsonl", json.dumps(ROWS), "bad-row", "JSON list"),
    ("a.json", json.dumps([*ROWS[:1], {"prompt": "x"}], indent=1), "bad-row", "line 6, field completion"),
    ("a.json", json.dumps(ROWS)[:-1], "unreadable-data", "does not close"),
    ("a.csv", CSV + "one, two,three\n", "bad-row", "line 7"),
    ("a.csv", CSV + 'one,"two\nthree,four\n', "unreadable-data", "line 7"),
    ("a.csv", "prompt,completion,\nOpen?,Yes, until six\n", "bad-row", "3 cells and the header has 2"),
    ("a.csv", CSV + CSV, "bad-row", "repeats the header"),
    ("a.csv", "prompt,completion,Prompt\na,b,c\n", "ambiguous-data", "two columns"),
    ("a.csv", "prompt,completion\n", "no-examples", "no rows"),
    ("a.csv", "left;right\na;b\n", "unknown-format", "columns: left, right"),
    ("a.csv", CSV.encode("utf-16"), "unreadable-data", "not UTF-8"),
    ("a.parquet", CSV, "unreadable-data", "not a Parquet file"),
    ("a.jsonl.gz", LINES, "unreadable-data", "cannot read"),
    ("a.jsonl.xz", LINES, "unreadable-data", "LZMAError"),
    ("a.csv", "one,two\n" + CSV, "bad-row", "header is below it"),
    ("a.tsv", 'source\ttarget\n"a\tb\nc\ne"\tf\n', "bad-row", "swallows the rows below"),
    ("a.csv", "Our rows\nleft;right\na;b\n", "unknown-format", "columns: left, right\n"),
    ("a.xlsx", CSV, "unreadable-data", "not an .xlsx file"),
    ("a.doc", CSV, "unreadable-data", ".jsonl"),
]


@pytest.mark.parametrize(("name", "content", "code", "cause"), BROKEN, ids=[case[3] for case in BROKEN])
def test_a_broken_file_is_refused(seen, tmp_path, name, content, code, cause):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in refusal(code, seen, tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json", "a.csv", "a.txt"])
def test_a_row_past_the_limit_is_refused_untokenized(seen, tmp_path, name):
    lines = ("word " * 200 + "\n") * 20_001
    row = json.dumps({"text": lines}).encode()
    content = {"a.jsonl.gz": gzip.compress(row, 1), "a.json": row, "a.csv": f'text\n"{lines}"'.encode()}
    (tmp_path / name).write_bytes(content.get(name, lines.encode()))
    text = refusal("row-too-long", seen, tmp_path / name, *["data.text_unit=file"] * (name == "a.txt"))
    assert "20,000,000 characters" in text and f"{name} line" in text


def test_a_misspelt_path_names_the_nearest_file(seen, tmp_path):
    write_rows(tmp_path / "train.jsonl", ROWS)
    assert "train.jsonl?" in refusal("data-not-found", seen, tmp_path / "trian.jsonl")


def test_bad_rows_are_dropped_only_on_request_and_counted_also_from_the_cache(seen):
    for _ in range(2):
        heard = Heard()
        assert seen([*ROWS, {"prompt": "x"}], "data.bad_rows=drop", heard=heard) == EXPECTED
        assert "1 of 5 rows dropped as unusable" in heard.warnings[0]
        assert "line 5: completion is missing" in heard.warnings[0]
