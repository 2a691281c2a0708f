import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from surefit import Config, Diagnosis
from surefit.commands.load_config import read_config
from surefit.config.errors import NOT_GIVEN, known_keys
from surefit.core.codes import codes

from running import Heard, refusal, summary, train


def test_every_fault_of_config_and_paths_is_named_at_once_before_torch_is_imported(config, tmp_path):
    config |= {"optimiser": {"lr": 1}, "parallel": {"engine": "ddp", "offload": "all"}}
    config["train"] |= {"epochs": 2, "patience": 1, "seed": "one"}
    config["model"] = {"name": "./no-such-model", "quantize": "nf4"}
    config["data"]["eval"] = str(tmp_path / "run.jsonl")
    (tmp_path / "run.yml").write_text(yaml.safe_dump(config))
    program = (
        "import sys, surefit\ntry: surefit.check('run.yml')\n"
        "except surefit.Diagnosis as error: print(error, {'torch', 'numpy'} & set(sys.modules))"
    )
    said = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60, cwd=tmp_path
    ).stdout
    lines = (tmp_path / "run.yml").read_text().splitlines()
    for key, words in {
        "optimiser": "did you mean optimizer?",
        "seed": "should be a valid integer",
        "steps": "give epochs or steps",
        "patience": "needs eval_every",
        "quantize": "needs an adapter",
    }.items():
        number = next(n for n, line in enumerate(lines, 1) if line.strip().startswith(f"{key}:"))
        assert re.search(rf"run.yml line {number}: .*{re.escape(words)}", said), said
    assert re.findall(r"error\[(.*)\]", said) == ["bad-config", "bad-layout", "model-not-found", "data-not-found"]
    assert said.endswith(" set()\n")
    assert summary(config["output"])["status"] == "refused"


def test_a_wrong_value_does_not_bring_false_conflicts_with_it(config):
    text = refusal("bad-config", train, config, "train.steps=many", "data.stream=true")
    assert "mistakes" not in text


def test_a_later_diagnosis_says_where_its_key_was_written(config, tmp_path):
    config["data"] |= {"max_length": 8, "overlong": "stop"}
    (tmp_path / "run.yml").write_text(yaml.safe_dump(config))
    assert refusal("row-too-long", train, tmp_path / "run.yml").endswith("run.yml line 2)")


def test_an_output_below_a_file(config, tmp_path):
    (tmp_path / "file").touch()
    assert "is not a folder" in refusal("cannot-write", train, config, f"output={tmp_path / 'file' / 'run'}")


def test_an_old_library(config, tmp_path, monkeypatch):
    (tmp_path / "peft-0.4.0.dist-info").mkdir()
    Path(tmp_path, "peft-0.4.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: peft\nVersion: 0.4.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip install 'peft>=" in refusal("bad-environment", train, config)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("checks.warn=rows_lost", "did you mean rows-lost?"),
        (f"output={'x' * 300}", "a name that a file can have"),
        ('data.train="a\\0b"', "a name that a file can have"),
        ("train.learning_rate=1", "did you mean optimizer.lr?"),
        ("parallel.deepspeed_config=~nobody-here/x.json", "cannot read"),
        ("checks.warn=not-finite", "cannot be a warning"),
        ("data.fields={source: text, target: text}", "names the column text twice"),
    ],
)
def test_a_setting_that_cannot_work(config, override, cause):
    assert cause in refusal("bad-config", train, config, override)


KEYS = st.sampled_from([".".join(key) for key in known_keys(Config, ())] + ["other", "train.other"])
LEAVES = (
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["auto", "prompt", "", "a\0b", "x" * 300, 0.5])
)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(LEAVES, inner, max_size=2))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.tuples(KEYS, VALUES), min_size=1, max_size=3))
def test_any_values_give_a_config_or_a_diagnosis(changes):
    overrides = [
        f"{key}={yaml.safe_dump([value], default_flow_style=True, sort_keys=False).strip()[1:-1]}"
        for key, value in changes
    ]
    start = {"model": {"name": "some/model"}, "data": {"train": "some/data"}, "output": "out"}
    try:
        assert read_config(start, overrides, Heard()).output != NOT_GIVEN
    except Diagnosis as diagnosis:
        assert diagnosis.code in codes()
