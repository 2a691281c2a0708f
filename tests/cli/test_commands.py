"""The commands, mostly as real processes."""

import json
import os
import pty
import re
import select
import subprocess
import time
from pathlib import Path

import pytest
import yaml

import tiny
from running import COMMAND, command, invoked, prepared, summary, write_rows


@pytest.fixture
def file(config, tmp_path):
    path = tmp_path / "my run.yml"
    path.write_text(yaml.safe_dump(config))
    return path


def test_train_then_generate_then_merge(config, file, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"instruction": "Greet.", "output": "two large lattes"}])
    trained = command("train", file, f"data.train={rows}", "adapter.rank=16", "train.steps=60", "optimizer.lr=0.02")
    assert (trained.returncode, trained.stdout) == (0, f"{config['output']}/model\n"), trained.stderr
    assert len(re.findall(r"^step \d+/60  loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left$", trained.stderr, re.M)) == 60
    assert not re.search(r"[\r\x1b]|Warning", trained.stderr)
    assert invoked("generate", config["output"], "--prompt", "Greet.").stdout == "two large lattes\n"
    assert invoked("export", config["output"], tmp_path / "merged", "--merge", "--precision=bf16").returncode == 0
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    assert invoked("generate", tmp_path / "merged", "--prompt", "Greet.").stdout == "two large lattes\n"


def test_data_prints_every_example_in_file_order(config, file):
    lines = [json.loads(line) for line in invoked("data", file, "--json").stdout.splitlines()]
    examples = prepared(config).corpus.in_file_order()
    assert lines == [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in examples]
    answers = [tiny.tokenizer().decode([label for label in line["labels"] if label != -100]) for line in lines]
    assert answers == [row["output"] + "</s>" for row in tiny.orders()]
    assert not Path(config["output"]).exists()


def test_data_shows_a_rows_text_as_text(file, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "[red]a\x1b[2J ", "completion": "[/b]"}])
    assert re.search(r"<s>\[red\]a\\x1b\[2J ?⟦ ?\[/b\]</s>⟧", invoked("data", file, f"data.train={rows}").stdout)


@pytest.mark.parametrize(
    ("override", "code"), [("optimiser.lr=1", "bad-config"), ("data.train=no.csv", "data-not-found")]
)
def test_a_refusal_exits_2_with_its_verdict(config, file, override, code):
    result = command("train", file, override)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"error[{code}]: ")
    assert (summary(config["output"])["status"], summary(config["output"])["diagnosis"]["code"]) == ("refused", code)


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(file):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen([*COMMAND, "train", file, "train.steps=80"], stderr=theirs, env=environment) as process:
        deadline = time.monotonic() + 200
        while process.poll() is None and time.monotonic() < deadline:
            if select.select([ours], [], [], 0.2)[0]:
                shown += os.read(ours, 1 << 16)
        process.kill()
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 0
    assert re.search(r"step \d+/80 .*━.* loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left", shown.decode(errors="replace"))
