"""A table's header and separator are found, or stated, and no row is taken for a header."""

import pytest

from surefit.data.readers.tables import likely_header

from running import refusal, write_workbook

ROWS = [[f"Wann ist am Tag {n} offen?", f"Um {n} Uhr."] for n in range(8)]
LABELLED = [[f"The tap in room {n} drips.", ("water", "power")[n % 2]] for n in range(8)]
HEADER = ["Frage", "Antwort"]


@pytest.mark.parametrize(
    ("top", "rows", "header"),
    [
        ([HEADER], ROWS, 0),
        ([["Kundenfragen"], HEADER], ROWS, 1),
        ([["Kundenfragen", "März 2026"], HEADER], ROWS, 1),
        ([["Exported:", "2026-03-01"], ["Customer message", "Team"]], LABELLED, 1),
        ([["Support tickets", "Spring"], ["Meldung", "Team"]], LABELLED, 1),
        ([["Tickets", "Spring"], [], HEADER], ROWS, 2),
        ([["Tickets", "Spring"], ["Nr", *HEADER]], [[str(n), *row] for n, row in enumerate(ROWS)], 1),
        ([["", *HEADER]], [[str(n), *row] for n, row in enumerate(ROWS)], 0),
        ([["Customer message", "Team"], ["Leak", "water"]], LABELLED, 0),
        ([["English", "German"]], [[f"word{n}", f"Wort{n}"] for n in range(8)], 0),
        ([["What do you think of the new shop?", "Mood"]], LABELLED, 0),
        ([["0", "1"]], LABELLED, 0),
        ([], LABELLED, None),
        ([], ROWS, None),
    ],
)
def test_where_an_unknown_header_is(top, rows, header):
    assert likely_header(top + rows, "rows") == header


def test_two_rows_that_could_each_be_the_header_are_named():
    assert "data.header_row=2" in refusal(
        "ambiguous-data", likely_header, [["Tickets", "Spring"], HEADER, *ROWS], "rows"
    )


@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_a_stated_header(seen, tmp_path, kind):
    def table(rows):
        if kind == "xlsx":
            return write_workbook(tmp_path / "a.xlsx", Rows=rows)
        (tmp_path / "a.csv").write_text("\n".join(map(",".join, rows)))
        return tmp_path / "a.csv"

    titled = table([["Our", "rows"], ["prompt", "completion"], ["q", "z"]])
    assert "data.header_row=2" in refusal("bad-row", seen, titled)
    assert seen(titled, "data.header_row=2") == ["<s>q⟦z</s>⟧"]
    numbered = "data.header_row=0", "data.fields={source: column2, target: column1}"
    assert seen(table([["z", "q"], ["j", "x"]]), *numbered) == ["<s>q⟦z</s>⟧", "<s>x⟦j</s>⟧"]


@pytest.mark.parametrize(("separator", "stated"), [("~", "'~'"), ("\t", "tab"), (":", "':'")])
def test_a_stated_separator(seen, tmp_path, separator, stated):
    (tmp_path / "a.csv").write_text(f"prompt{separator}completion\na,b;c{separator}d|e\n")
    assert seen(tmp_path / "a.csv", f"data.separator={stated}") == ["<s>a,b;c⟦d|e</s>⟧"]


def test_the_separator_that_excel_states(seen, tmp_path):
    (tmp_path / "a.csv").write_text("sep=~\nprompt~completion\na,b~c\n")
    assert seen(tmp_path / "a.csv") == ["<s>a,b⟦c</s>⟧"]


def test_tabs_with_no_quoting_keep_every_row_and_quote(seen, tmp_path):
    (tmp_path / "a.tsv").write_text('source\ttarget\n"a\tb\n"c" d\te\nf"\tg\n')
    assert seen(tmp_path / "a.tsv") == ['<s>"a⟦b</s>⟧', '<s>"c" d⟦e</s>⟧', '<s>f"⟦g</s>⟧']
