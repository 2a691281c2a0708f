import re
from pathlib import Path

import pytest

from surefit.config import Config, load_config
from surefit.config.mistakes import known_keys
from surefit.diagnoses.codes import codes

import tiny
from running import SHARED, Heard, command, metrics, needs_shared, train
from scoring import failures


def test_every_config_key_is_documented():
    page = (tiny.ROOT / "docs" / "config.md").read_text()
    assert [key for key in known_keys(Config, ()) if not re.search(rf"[`.]{key[-1]}`", page)] == []


def test_every_code_in_the_source_is_explained_and_the_page_is_made_from_that():
    source = "".join(file.read_text() for file in (tiny.ROOT / "src").rglob("*.py"))
    assert set(codes()) == set(re.findall(r'\b(?:Diagnosis|fault)\(\s*"([\w-]+)"', source))
    assert (tiny.ROOT / "docs" / "diagnoses.md").read_text() == command("explain", "--page").stdout


def test_the_page_of_other_tools_keys_is_made_from_the_tables():
    assert (tiny.ROOT / "docs" / "their-keys.md").read_text() == command("convert", "--page").stdout


def test_explain():
    assert "65,504" in command("explain", "error[fp16-overflow]").stdout
    unknown = command("explain", "fp16-overflo")
    assert (unknown.returncode, "did you mean fp16-overflow?" in unknown.stderr) == (2, True)


@needs_shared
def test_the_drill_has_every_failure_of_the_list():
    listed = re.findall(r"^\| ([A-Z]\d+) \|", (SHARED.parent / "failures.md").read_text(), re.M)
    marks = "".join(
        re.findall(r"mark\.drill\(.*?\)", "".join(map(Path.read_text, (tiny.ROOT / "tests").rglob("*.py"))))
    )
    assert list(failures()) == listed
    assert set(re.findall(r'"(\w+)"', marks)) == set(listed)


def test_the_example_with_stages_runs(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    result = train("examples/stages.yml", f"model.name={model()}", "train.steps=2", f"output={tmp_path / 'run'}")
    assert (result.output.name, len(metrics(result.output, "reward"))) == ("ppo", 2)


@pytest.mark.pretrained
def test_the_readmes_example_learns_to_write_an_order(tmp_path, monkeypatch):
    assert "surefit train examples/orders.yml" in (tiny.ROOT / "README.md").read_text()
    monkeypatch.chdir(tiny.ROOT)
    heard = Heard()
    result = train("examples/orders.yml", "train.precision=fp32", f"output={tmp_path / 'run'}", heard=heard)
    assert heard.warnings == []
    before, after = metrics(result.output, "eval_loss")
    assert after < before / 10
    (prompt,) = load_config("examples/orders.yml").train.sample_prompts
    answer = command("generate", result.output, "--prompt", prompt).stdout
    assert answer == '{"drink": "mocha", "size": "large", "milk": "oat", "count": 2}\n'
