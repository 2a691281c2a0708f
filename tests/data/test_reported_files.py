"""Small files in the shape of public reports, read where they lie beside the project."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from running import FAULTS, invoked, needs_shared, prepared, refusal

pytestmark = [needs_shared, pytest.mark.pretrained]
QWEN3 = Path(find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def shown(monkeypatch, tmp_path):
    def run(case, *overrides):
        monkeypatch.chdir(FAULTS / case)
        return invoked("data", "run.yml", f"model.name={SMOL}", f"output={tmp_path / 'run'}", "--limit", 9, *overrides)

    return run


def test_dedup_and_holdout(monkeypatch):
    monkeypatch.chdir(FAULTS / "dedup-and-holdout")
    corpus = prepared("run.yml").corpus
    trained, held_out = (
        [each.place.number for each in side] for side in (corpus.in_file_order(), corpus.held_out_examples())
    )
    assert (len(held_out), sorted(trained + held_out)) == (1, [1, 4, 5, 6])


@pytest.mark.slow
def test_text_and_label(shown):
    stopped = shown("text-and-label")
    assert stopped.returncode == 2 and '"target": "topic"' in stopped.stderr and "data.format=text" in stopped.stderr
    assert yaml.safe_load(invoked("init", SMOL, "rows.csv").stdout)["data"]["fields"] == {
        "source": "text",
        "target": "topic",
    }


@pytest.mark.slow
def test_unused_context(shown):
    text = shown("unused-context").stdout
    assert "from noon until late.<|im_end|>\n<|im_start|>assistant\n⟦At noon.<|im_end|>⟧" in text


def test_wrapped_prose(shown):
    assert f"⟦{(FAULTS / 'wrapped-prose' / 'book.txt').read_text().strip()}<|im_end|>⟧" in shown("wrapped-prose").stdout


def test_same_pairs(monkeypatch):
    monkeypatch.chdir(FAULTS / "same-pairs")
    assert "holds a preference" in refusal("no-examples", prepared, "run.yml")


def test_loss_false(shown):
    answers = [part.partition("<")[0] for part in shown("loss-false").stdout.split("\n⟦")[1:]]
    assert answers == ["A herring.", "An oak."]


def test_sharegpt_think_call(shown):
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>'
    text = shown("sharegpt-think-call", f"data.chat_template={QWEN3}").stdout
    assert f"⟦<think>\nI need the tide table.\n</think>\n\n{call}<|im_end|>⟧" in text
