import shutil
from pathlib import Path

import pytest

import tiny
from running import Heard, assert_same_run, merged, metrics, prepared, refusal, train

HELD_OUT = "data.eval_share=0.1"


@pytest.mark.slow
@pytest.mark.drill("K2")
def test_stopping_in_the_second_epoch_with_shuffling_and_dropout(config, model, tmp_path):
    settings = f"model.name={model(dropout=0.2)}", "train.epochs=2", "train.batch_size=12"
    with pytest.raises(KeyboardInterrupt):
        train(config, *settings, heard=Heard(terminate_at=9))
    train(config, *settings)
    assert_same_run(config["output"], train(config, *settings, f"output={tmp_path / 'unbroken'}").output)


@pytest.mark.drill("K4")
def test_a_volume_that_cannot_hold_the_run(config, monkeypatch):
    """It has room for the rehearsal's one checkpoint, but not for all that are to be kept."""
    usage = shutil.disk_usage(Path(config["output"]).parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    text = refusal("no-disk-room", train, config, "train.save_every=1")
    assert f"{config['output']} has no room for this run's checkpoints and model" in text
    assert train(config).status == "done"


@pytest.mark.drill("K7", "K8")
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen2", ["adapter.modules_to_save=[embed_tokens, lm_head]"]),
        ("llama", ["adapter={}", "model.quantize=nf4", "optimizer.lr=2e-4"]),
    ],
)
def test_merging_keeps_what_was_learned(config, model, kind, overrides):
    settings = f"model.name={model(kind)}", HELD_OUT, *overrides
    train(config, *settings)
    before, after = metrics(config["output"], "eval_loss")
    found, _ = tiny.plain_loss(merged(config), prepared(config, *settings).corpus.held_out_examples())
    assert abs(found.item() - after) < 0.01 * (before - after)


@pytest.mark.drill("K4")
def test_a_volume_that_something_else_fills(config, monkeypatch):
    usage, heard = shutil.disk_usage(Path(config["output"]).parent), Heard()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000) if 2 in heard.steps else usage)
    assert "(508,884 bytes)" in refusal("no-disk-room", train, config, "train.save_every=1", heard=heard)
    assert [path.name for path in Path(config["output"], "checkpoints").iterdir()] == ["step-1"]
