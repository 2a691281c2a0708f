from collections import Counter

import pytest
import tickets

from surefit.data.labels import near_twins

from running import Heard, invoked, prepared, train


@pytest.mark.parametrize(
    ("rare", "usual", "are_twins"),
    [
        ("biling", "billing", True),
        ("Shipping ", "shipping", True),
        ("card-lost", "card_lost", True),
        ("refudn", "refund", True),
        ("invalid", "valid", False),
        ("tier b", "tier a", False),
        ("level 2", "level 1", False),
        ("-1", "1", False),
        ("ham", "spam", False),
    ],
)
def test_twins_are_spellings_of_one_label(rare, usual, are_twins):
    assert near_twins(Counter({usual: 50, rare: 2})) == [(rare, usual)] * are_twins


def test_two_common_labels_are_no_misspelling():
    assert near_twins(Counter({"billing": 50, "filling": 40})) == []


@pytest.mark.parametrize("has_template", [False, True])
def test_labels_are_counted_and_twins_named_before_training(model, chat_model, tmp_path, has_template):
    rows = tickets.rows(100)
    rows[0]["category"], rows[1]["category"], heard = "biling", "Shipping ", Heard()
    config = tickets.config_for(chat_model() if has_template else model(), tmp_path, rows)
    train(config, "train.steps=1", "eval.answers=0", heard=heard)
    billing = sum(row["category"] == "billing" for row in rows)
    assert "the answers are 6 labels" in heard.notes and f"billing {billing}," in heard.notes
    (warning,) = [text for text in heard.warnings if "spelled" in text]
    assert f"'biling' (1 row) is like 'billing' ({billing} rows)" in warning and "'Shipping ' (1 row)" in warning


@pytest.mark.parametrize("seed", range(3))
def test_each_label_has_its_share_of_the_held_out_rows(on_tickets, seed):
    corpus, rows = prepared(on_tickets, f"train.seed={seed}", "data.eval_share=0.1").corpus, tickets.rows(240)
    held = Counter(rows[example.place.number - 2]["category"] for example in corpus.held_out_examples())
    for label, count in Counter(row["category"] for row in rows).items():
        assert abs(held[label] - count / 10) < 1


def test_the_held_out_rows_are_written_whole(router, tmp_path):
    assert invoked("data", router / "config.yaml", "--held-out", tmp_path / "held.csv").returncode == 0
    written, judged = tickets.read_csv(tmp_path / "held.csv"), (router / "eval.json").read_text()
    assert len(written) == 40 and all(row in tickets.rows(240) and row["text"] in judged for row in written)
    again = invoked("data", router / "config.yaml", "--held-out", tmp_path / "held.csv")
    assert (again.returncode, "already exists" in again.stderr) == (2, True)
