"""A sheet gives the examples that it shows, or names the cell whose text is in doubt."""

import gzip
import re
from datetime import datetime, time
from pathlib import Path

import pytest

from running import Heard, refusal, write_workbook

HEADER = ["Question ", "ANSWER"]
SHOWN = [
    ("NA", "NA"),
    ("Größe 東京_x000D_\nzwei", "Größe 東京\nzwei"),
    (42, "42"),
    (0.1 + 0.2, "0.3"),
    (True, "TRUE"),
    ((1.5, "0.00"), "1.50"),
    ((-2.345, "0.00"), "-2.35"),
    ((7, "000"), "007"),
    ((0.125, "0.0%"), "12.5%"),
    ((datetime(2020, 1, 2), "yyyy\\-mm\\-dd"), "2020-01-02"),
    ((datetime(2020, 1, 2), "mm-dd-yy"), "2020-01-02"),
    ((1234.5, "#,##0.00"), "1,234.50"),
    ((1234.5, '"$"#,##0.00'), "$1,234.50"),
    ((-1234.5, "$#,##0"), "-$1,235"),
    ((-0.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)'), "($0.50)"),
    ((12, "#,##0.00\\ [$€-407]"), "12.00 €"),
    ((3.1, "[$£-809]#,##0.00"), "£3.10"),
    ((9.99, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'), "$9.99"),
    ((0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'), "$-"),
    ((2.5, '0.## "kg"'), "2.5 kg"),
    ((time(9, 5), "h:mm"), "9:05"),
    ((time(9, 5, 7), "hh:mm:ss"), "09:05:07"),
]


def test_cells_are_read_as_they_are_shown(seen, tmp_path):
    rows = [["Our questions"], [], [None, *HEADER, "Added"], []]
    rows += [[None, "Ask:", cell, (datetime(2020, 1, 2), "mm-dd-yy")] for cell, _ in SHOWN]
    path, heard = write_workbook(tmp_path / "my rows.XLSX", Notes=[["read me"]], Empty=[], Rows=rows), Heard()
    assert seen(path, heard=heard) == [f"<s>Ask:⟦{text}</s>⟧" for _, text in SHOWN]
    assert heard.warnings == [f"{path} sheet Notes has no known columns, and is not read"]
    (tmp_path / "a.xlsx.gz").write_bytes(gzip.compress(Path(path).read_bytes()))
    assert seen(tmp_path / "a.xlsx.gz") == seen(path)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["Ask:", (datetime(2020, 1, 2), "d-mmm")], "in the format d-mmm"),
        (["Ask:", (1234.5, "# ?/?")], "stored as 1234.5"),
        (["Ask:", "#N/A"], "holds the error #N/A"),
        (["=A2", "=B2"], "a formula with no saved result"),
        (["Ask:"], "answer is missing"),
    ],
)
def test_a_cell_in_doubt_is_named(seen, tmp_path, row, cause):
    text = refusal("bad-row", seen, write_workbook(tmp_path / "a.xlsx", Rows=[HEADER, ["a", "b"], row]))
    assert cause in text and "a.xlsx sheet Rows row 3" in text


def test_the_cells_in_doubt_are_named_together(seen, tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Rows=[HEADER, ["a", "#N/A"], ["a", "b"], *[["a", "#REF!"]] * 20])
    stopped, heard = refusal("bad-row", seen, path), Heard()
    assert len(seen(path, "data.bad_rows=drop", heard=heard)) == 1
    for text in (stopped, heard.notes):
        assert list(map(int, re.findall(r"Rows row (\d+)", text))) == [2, *range(4, 13)]
    assert "21 of 22 rows dropped" in heard.notes


def test_notes_are_passed_over_and_a_sheet_that_may_hold_more_rows_is_not(seen, tmp_path):
    rows, notes = [["q", "z"], ["j", "x"], ["k", "v"]], [["Read me"], ["Made", "today"]]
    path = write_workbook(tmp_path / "a.xlsx", Notes=notes, Rows=[["Frage", "Antwort"], *rows])
    assert "columns: Frage, Antwort" in refusal("unknown-format", seen, path)
    assert "May, June" in refusal(
        "ambiguous-data", seen, write_workbook(tmp_path / "b.xlsx", May=[HEADER, *rows], June=rows)
    )


def test_of_two_sheets_that_fit_one_must_be_chosen(seen, tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Old=[HEADER, ["a:", "old"]], New=[HEADER, ["a:", "new"]])
    assert "Old, New" in refusal("ambiguous-data", seen, path)
    assert seen({"path": path, "subset": "New"}) == ["<s>a:⟦new</s>⟧"]
    assert "no sheet Neu" in refusal("data-not-found", seen, {"path": path, "subset": "Neu"})
