import re

import pytest

from surefit.config import Config, load_config
from surefit.config.reading import _known_keys

import tiny
from running import command, metrics, train


def test_every_config_key_is_documented():
    page = (tiny.ROOT / "docs" / "config.md").read_text()
    assert [key for key in _known_keys(Config, ()) if not re.search(rf"[`.]{key[-1]}`", page)] == []


def test_the_documented_codes_are_those_in_the_source():
    source = "".join(file.read_text() for file in (tiny.ROOT / "src").rglob("*.py"))
    documented = re.findall(r"^\| `([\w-]+)` \|", (tiny.ROOT / "docs" / "diagnoses.md").read_text(), re.M)
    assert set(documented) == set(re.findall(r'Diagnosis\(\s*"([\w-]+)"', source))


@pytest.mark.pretrained
def test_the_readmes_example_learns_to_write_an_order(tmp_path, monkeypatch):
    assert "surefit train examples/orders.yml" in (tiny.ROOT / "README.md").read_text()
    monkeypatch.chdir(tiny.ROOT)
    result = train("examples/orders.yml", "train.precision=fp32", f"output={tmp_path / 'run'}")
    before, after = metrics(result.output, "eval_loss")
    assert after < before / 10
    (prompt,) = load_config("examples/orders.yml").train.sample_prompts
    answer = command("generate", result.output, "--prompt", prompt).stdout
    assert answer == '{"drink": "mocha", "size": "large", "milk": "oat", "count": 2}\n'
