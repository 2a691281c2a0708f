"""Runs that stop learning are stopped, and those that only look odd are not."""

import math
from pathlib import Path

import pytest
import torch

from surefit.checks.loss_runaway import RunawayCheck
from surefit.core.events import Stepped

from running import LAYOUTS, Heard, metrics, refusal, summary, train, write_rows


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.lr=1e-12"],
        ["optimizer.lr=1e-30", "adapter={}"],
        ["optimizer.eps=1e9", "adapter.type=prompt"],
        ["optimizer={name: sgd, lr: 0.01, clip: 1e-9}"],
        ["adapter.alpha=1e-20"],
        ["optimizer.clip=1e-20", "optimizer.weight_decay=0.1"],
    ],
    ids=" ".join,
)
def test_weights_that_do_not_move(config, overrides):
    assert "have not moved by step 1" in refusal("weights-still", train, config, *overrides)
    assert summary(config["output"])["status"] == "stopped"
    assert not Path(config["output"], "model").exists()


def test_weights_that_stop_moving(config):
    def dead(module, _, output):
        if type(module).__name__ == "LlamaDecoderLayer" and output.requires_grad and len(heard.steps) >= 3:
            output.register_hook(torch.zeros_like)

    heard, settings = Heard(), ("adapter={}", "optimizer={weight_decay: 0.1, schedule: constant}", "train.steps=99")
    with torch.nn.modules.module.register_module_forward_hook(dead):
        text = refusal("weights-still", train, config, *settings, heard=heard)
    assert "stopped learning by step 21" in text
    assert "does not depend on the trained weights" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer={lr: 1e-7, warmup_steps: 40, weight_decay: 0.1}", "train.steps=40", "train.batch_size=1"],
        ["optimizer={name: sgd}"],
        ["adapter={targets: [embed_tokens]}"],
    ],
    ids=" ".join,
)
def test_slow_learning_is_no_alarm(config, overrides):
    heard = Heard()
    assert train(config, *overrides, heard=heard).status == "done"
    assert all("hardly changed" in text for text in heard.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "lr"), [(1, 100), (99, 1), (99, 3)])
def test_a_loss_that_runs_away(config, steps, lr):
    heard, settings = Heard(), (f"train.steps={steps}", f"optimizer.lr={lr}", "train.save_every=1")
    refusal("loss-runaway", train, config, *settings, "train.keep_checkpoints=1", heard=heard)
    assert summary(config["output"])["step"] <= 10
    assert f"optimizer.lr is {lr}" in heard.warnings[0]
    assert not Path(config["output"], "model").exists()
    assert steps == 1 or len(list(Path(config["output"], "checkpoints").iterdir())) > 1


def test_a_guard_that_is_turned_down_warns_once(config):
    heard = Heard()
    train(config, "train.steps=12", "optimizer.lr=1", "checks.warn=loss-runaway", heard=heard)
    assert [event.code for event in heard if getattr(event, "code", "")] == ["loss-runaway"]


@pytest.mark.slow
def test_harder_data_is_not_a_runaway(config, tmp_path):
    easy = [{"input_ids": [1, *[10, 11] * 20, 2]}] * 40
    hard = [{"input_ids": [1, *range(20 + 30 * n, 70 + 30 * n), 2]} for n in range(12)]
    first = train(
        config, f"data.train={write_rows(tmp_path / 'easy.jsonl', easy)}", "train.steps=40", "optimizer.lr=0.02"
    )
    settings = f"model.name={first.model}", f"data={{train: {write_rows(tmp_path / 'both.jsonl', easy[:4] + hard)}}}"
    second = train(
        config,
        *settings,
        "data.shuffle=false",
        "train={batch_size: 1}",
        "optimizer.lr=1e-4",
        f"output={tmp_path / 'second'}",
    )
    losses = metrics(second.output, "loss")
    assert min(losses[4:]) > 3 * (1.5 * losses[0] + 1)


def test_a_spike_costs_no_measurement_and_a_high_plateau_few():
    looks = []
    runaway = RunawayCheck(2.0, lambda: looks.append(None) or 2.0)
    for step, loss in enumerate([2, 2, 50, 30, 6, 2, 2, 2, 2, 2]):
        assert runaway.after(step, loss, 2.0) == []
    assert not looks
    for step in range(1000):
        assert runaway.after(step, 7 + math.sin(step), 2.0) == []
    assert 0 < len(looks) < 4


def test_state_that_an_update_made_infinite_is_not_saved(config):
    settings = "optimizer={name: sgd, lr: 3e38, clip: 0, weight_decay: 100}", "train.save_every=1"
    heard = Heard()
    assert "policy/weights/" in refusal("not-finite", train, config, *settings, heard=heard)
    assert [event.step for event in heard if isinstance(event, Stepped)] == [1]
    assert not list(Path(config["output"]).glob("checkpoints/*"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_a_gradient_that_is_not_finite_on_one_rank_is_traced(config, start, layout):
    run = start(LAYOUTS[layout], "parallel.processes=2", faults=[(1, "forward", 1, "poisoned_gradient")])
    assert run.status() == 3, run.stderr
    found = summary(config["output"])["diagnosis"]
    assert (found["message"], found["rank"]) == ("the gradient at step 2 is not finite", 1)
    assert found["at"].startswith("model.layers.1.mlp")


@pytest.mark.slow
def test_weights_that_move_and_change_nothing(config):
    settings = "adapter.alpha=1e-6", "optimizer={schedule: constant}", "train.batch_size=1"
    assert "3 steps have not changed" in refusal("weights-still", train, config, *settings)
    assert "10 steps have not changed" in refusal(
        "weights-still", train, config, *settings, "train.steps=99", f"output={config['output']}2"
    )


@pytest.fixture
def learned(config, tmp_path):
    """A model that knows the orders well."""
    return f"model.name={train(config, 'train.steps=50', f'output={tmp_path}/learned').model}"


@pytest.mark.slow
def test_smoothing_is_no_runaway_and_a_last_step_that_harms_is_pointed_out(config, learned):
    settings, heard = (learned, "objective.label_smoothing=0.5", "optimizer.lr=3e-3"), Heard()
    with pytest.raises(KeyboardInterrupt):
        train(config, *settings, "train.steps=6", heard=Heard(terminate_at=1))
    assert train(config, *settings, "train.steps=6").status == "done"
    train(config, learned, "train.steps=1", "optimizer.lr=0.05", f"output={config['output']}2", heard=heard)
    assert "the loss has risen" in heard.warnings[0]
