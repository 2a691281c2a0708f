"""Support tickets whose category follows from one word, which a tiny model learns in a second."""

import csv
import json
import random
from pathlib import Path

from running import invoked

WORDS = {"billing": "latte", "shipping": "mocha", "returns": "window", "account": "please"}
FILLERS = ["one", "two", "three", "four", "large", "small", "oat", "soy", "milk", "table", "with", "for", "the", "to"]


def rows(count, seed=0):
    rng = random.Random(seed)
    labels = rng.choices(list(WORDS), [4, 3, 2, 1], k=count)
    texts = [" ".join([*rng.sample(FILLERS, 5), WORDS[label]]) for label in labels]
    return [
        {"id": f"{number:05d}", "date": "2026-01-05", "text": text, "category": label}
        for number, (text, label) in enumerate(zip(texts, labels, strict=True))
    ]


def unlabelled(count, seed=1):
    return [{key: value for key, value in row.items() if key != "category"} for row in rows(count, seed)]


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def config_for(model, folder, tickets=None):
    data = {"train": write_csv(folder / "tickets.csv", tickets or rows(240)), "eval_share": 40}
    return {
        "model": {"name": model},
        "data": data | {"fields": {"source": "text", "target": "category"}, "ignore": ["id", "date"]},
        "train": {"steps": 40, "batch_size": 16, "precision": "fp32", "device": "cpu"},
        "optimizer": {"lr": 1e-2},
        "watchdog": {"enabled": False},
        "output": str(folder / "run"),
    }


def evaluated(*arguments):
    result = invoked("eval", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def finding(outcome, kind):
    return next((each for each in outcome["findings"] if each["kind"] == kind), None)
