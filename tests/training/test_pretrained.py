"""Real models learn from real data. SUREFIT_TEST_SCALE=3 triples the steps and held-out rows, and rehearses each."""

import os

import pytest

from running import SHARED, Heard, metrics, needs_shared, train

pytestmark = [pytest.mark.pretrained, needs_shared]

SCALE = int(os.environ.get("SUREFIT_TEST_SCALE", "1"))
BASE = "model.name=HuggingFaceTB/SmolLM2-135M", "data.max_length=256", "data.overlong=truncate"
INSTRUCT = "model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "adapter={}", "optimizer.lr=5e-4"
TRANSLATING = (
    "model.name=google/flan-t5-small",
    "data.fields={source: translation.en, target: translation.de}",
    "data.prefix='translate English to German: '",
)
# The files' prefix, held-out rows, and settings.
JOBS = {
    "lora": ("alpaca/", 8, [*BASE, "adapter={}", "optimizer.lr=5e-4", "data.max_length=128"]),
    "qlora": ("alpaca/", 8, [*BASE, "adapter={}", "optimizer.lr=5e-4", "model.quantize=nf4"]),
    "full": ("alpaca/", 8, BASE),
    "prompt": ("alpaca/", 8, [*BASE, "adapter.type=prompt"]),
    "chat": ("chat/sharegpt_", 8, [*INSTRUCT, "data.max_length=256"]),
    "tools": ("chat/tools_openai_", 3, [*INSTRUCT, "train.batch_size=1"]),
    "imdb": (
        "imdb/",
        8,
        [
            *("model={name: distilbert/distilgpt2, quantize: int8}", "adapter={dropout: 0.05}", "optimizer.lr=5e-4"),
            *("data.blocks=true", "data.max_length=1024", "train.batch_size=1"),
        ],
    ),
    "translation": ("translation/", 64, [*TRANSLATING, "optimizer={name: adafactor, lr: 1e-4}", "train.batch_size=32"]),
}


def job(tmp_path, prefix, rows):
    lines = (SHARED / f"{prefix}test.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "held_out.jsonl").write_bytes(b"".join(lines[: rows * SCALE]))
    return {
        "data": {"train": SHARED / f"{prefix}train.jsonl", "eval": tmp_path / "held_out.jsonl"},
        "train": {"steps": 3 * SCALE, "batch_size": 3},
        "output": tmp_path / "run",
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_held_out_loss_falls(tmp_path, name):
    prefix, rows, settings = JOBS[name]
    heard = Heard()
    rehearses = SCALE > 1 or name in ("lora", "translation")  # it takes as long as the three steps
    settings = [*settings, f"checks.rehearsal={rehearses}", f"eval.answers={8 * (name == 'translation')}"]
    result = train(job(tmp_path, prefix, rows), *settings, heard=heard)
    before, after = metrics(result.output, "eval_loss")
    print(f"{name}: held-out loss {before:.3f} -> {after:.3f}")
    assert after < before and result.outcome["verdict"] != "worse"
    assert "does not match" not in heard.notes and "do not match" not in heard.notes
    assert "packed micro-batches" in heard.notes
