"""A run that is broken off and resumed equals the unbroken run, bit for bit."""

import json
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from surefit.core.events import Evaluated, Stepped
from surefit.training.run_folder import RunFolder

import tiny
from running import COMMAND, Heard, assert_same_run, covering, metrics, refusal, snapshot, summary, train, write_rows

RESUMED_BY_DEFAULT = "llama", "gpt2", "opt", "mixtral", "t5", "bart", "gemma3"
LONGER = "train.steps=6", "train.save_every=2", "train.eval_every=2", "data.eval_share=0.05", "optimizer.warmup_steps=2"


class Killed(BaseException):
    """Nothing catches this, so the run leaves what a kill at that moment would."""


def at_step(step, act, kind=Stepped):
    def listen(event):
        if isinstance(event, kind) and event.step == step:
            act()

    return listen


def kill():
    raise Killed


def assert_resumes(config, *overrides):
    unbroken = f"{config['output']}-unbroken"
    train(config, *overrides, f"output={unbroken}")
    with pytest.raises(Killed):
        train(config, *overrides, heard=at_step(5, kill))
    heard = Heard()
    train(config, *overrides, heard=heard)
    assert [event.step for event in heard if isinstance(event, Stepped)] == [5, 6]
    assert_same_run(config["output"], unbroken)


@pytest.mark.parametrize("kind", covering(zip(tiny.ARCHITECTURES), lambda kind: kind in RESUMED_BY_DEFAULT))
def test_every_architecture_with_dropout(config, model, kind):
    assert_resumes(config, f"model.name={model(kind, dropout=0.2)}", *LONGER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["adapter={dropout: 0.3}", "train.recompute=true"],
        ["adapter={dora: true}", "data.chat_template=chatml"],
        ["adapter={dropout: 0.3}", "model.quantize=nf4"],
        ["adapter={dropout: 0.3}", "model.quantize=int8"],
        ["adapter={type: prompt}"],
        ["optimizer.name=adamw_8bit"],
        ["optimizer.name=adafactor"],
        ["optimizer.name=sgd", "optimizer.momentum=0.9"],
        ["train.precision=bf16"],
        ["train.precision=fp16"],
        ["train.batch_tokens=1500"],
        ["data.stream=true", f"data.eval={tiny.ORDERS}", "data.eval_share=null"],
    ],
    ids=" ".join,
)
def test_every_method(config, model, overrides):
    assert_resumes(config, f"model.name={model(dropout=0.2)}", *LONGER, *overrides)


def test_dropout_is_on_in_training_and_off_in_evaluation(config, model):
    train(config, *LONGER)
    train(config, *LONGER, f"model.name={model(dropout=0.2)}", f"output={config['output']}2")
    plain, dropped = metrics(config["output"]), metrics(config["output"] + "2")
    assert plain[0] == dropped[0]
    assert plain[1]["loss"] != dropped[1]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)],
)
def test_a_real_signal(config, model, tmp_path, number, status):
    config["model"]["name"] = model("gpt2", dropout=0.2)
    config["train"] |= {"steps": 60, "save_every": 7}
    file, output = tmp_path / "run.yml", Path(config["output"])
    file.write_text(yaml.safe_dump(config))
    train(file, f"output={tmp_path / 'unbroken'}")
    with subprocess.Popen([*COMMAND, "train", file], stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 120
            while not (output / "checkpoints" / "step-7").exists() and time.monotonic() < deadline:
                time.sleep(0.005)
            process.send_signal(number)
            assert process.wait(60) == status
        finally:
            process.kill()
    if number != signal.SIGKILL:
        reached = metrics(output)[-1]["step"]
        assert (summary(output)["status"], summary(output)["step"]) == ("interrupted", reached)
        assert (output / "checkpoints" / f"step-{reached}").is_dir()
    assert not (output / "model").exists()
    train(file)
    assert_same_run(output, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Stepped, Evaluated])
def test_an_interrupt_beside_an_evaluation_leaves_it_once(config, kind):
    train(config, *LONGER, f"output={config['output']}2")
    with pytest.raises(KeyboardInterrupt):
        train(config, *LONGER, heard=at_step(4, lambda: signal.raise_signal(signal.SIGTERM), kind))
    train(config, *LONGER)
    assert_same_run(config["output"], config["output"] + "2")


@pytest.mark.slow
def test_a_finished_run_is_left_alone_also_by_its_own_config(config):
    first = train(config, *LONGER, "adapter.rank=2")
    before = snapshot(config["output"])
    resolved = Path(config["output"], "config.yaml")
    assert "auto" not in resolved.read_text().split("\n", 1)[1]
    assert train(config, *LONGER, "adapter.rank=2") == train(resolved) == first
    assert snapshot(config["output"]) == before
    train(resolved, f"output={config['output']}2")
    assert_same_run(config["output"], config["output"] + "2")


def test_the_length_and_the_layout_may_change(config):
    train(config, "optimizer.schedule=constant", "train.steps=5", f"output={config['output']}2")
    train(config, "optimizer.schedule=constant")
    train(config, "optimizer.schedule=constant", "train.steps=5", "train.micro_batch_tokens=1", "train.recompute=true")
    assert metrics(config["output"], "loss") == pytest.approx(metrics(config["output"] + "2", "loss"), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    ["train.seed=1", "train.batch_size=2", "optimizer.lr=0.5", "adapter.rank=2", "data.max_length=99", "train.steps=2"],
)
def test_a_change_to_what_a_step_is_gets_refused_and_touches_nothing(config, change):
    train(config)
    before = snapshot(config["output"])
    text = refusal("run-changed", train, config, change)
    assert ("past the 2" if change == "train.steps=2" else change.partition("=")[0]) in text
    refusal("bad-config", train, config, "nonsense=1")
    assert snapshot(config["output"]) == before


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["false", "true"])
def test_data_is_known_by_its_content(config, tmp_path, stream):
    train(config, f"data.stream={stream}")
    moved = f"data.stream={stream}", f"data.train={write_rows(tmp_path / 'moved.jsonl', tiny.orders())}"
    assert train(config, *moved, "train.steps=4").step == 4
    write_rows(tmp_path / "moved.jsonl", tiny.orders()[::-1])
    assert "examples differ" in refusal("run-changed", train, config, *moved, "train.steps=5")


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["flipped", "cut", "no manifest"])
@pytest.mark.drill("K5")
def test_a_damaged_checkpoint_gives_way_to_the_one_before(config, damage):
    train(config, *LONGER, f"output={config['output']}2")
    with pytest.raises(Killed):
        train(config, *LONGER, heard=at_step(5, kill))
    tensors = Path(config["output"], "checkpoints/step-4/state.safetensors")
    whole = tensors.read_bytes()
    if damage == "no manifest":
        tensors.with_name("checkpoint.json").unlink()
    else:
        tensors.write_bytes(whole[:-1] + (bytes([whole[-1] ^ 1]) if damage == "flipped" else b""))
    with Path(config["output"], "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    heard = Heard()
    train(config, *LONGER, heard=heard)
    assert "step-4 is damaged" in heard.warnings[0]
    assert_same_run(config["output"], config["output"] + "2")


def test_a_checkpoint_from_a_later_format_is_refused(config):
    train(config)
    manifest = Path(config["output"], "checkpoints/step-3/checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "upgrade" in refusal("bad-checkpoint", train, config, "train.steps=4")


def test_a_model_whose_checkpoints_are_gone_is_not_trained_over(config):
    train(config)
    shutil.rmtree(Path(config["output"], "checkpoints"))
    assert train(config).step == 3
    refusal("bad-checkpoint", train, config, "train.steps=4")


def test_an_adapter_is_not_resumed_on_other_weights(config, tmp_path):
    settings = f"model.name={tiny.save('llama', tmp_path / 'base')}", "adapter={}"
    train(config, *settings)
    tiny.save("llama", tmp_path / "base", initializer_range=0.2)
    assert "not those" in refusal("run-changed", train, config, *settings, "train.steps=4")


def test_a_bad_row_in_a_stream_loses_no_step(config, tmp_path):
    rows = tiny.orders() * 2
    settings = f"data={{train: {tmp_path / 'rows.jsonl'}, stream: true, shuffle: false}}", "train.batch_size=40"
    write_rows(tmp_path / "rows.jsonl", [*rows[:110], {"instruction": "x"}, *rows[111:]])
    assert "line 111" in refusal("bad-row", train, config, *settings)
    write_rows(tmp_path / "rows.jsonl", rows)
    heard = Heard()
    train(config, *settings, heard=heard)
    assert [event.step for event in heard if isinstance(event, Stepped)] == [3]


def test_only_the_last_few_checkpoints_are_kept(config):
    train(config, "train.steps=12", "train.save_every=1", "train.keep_checkpoints=2")
    assert sorted(path.name for path in Path(config["output"], "checkpoints").iterdir()) == ["step-11", "step-12"]


def test_an_output_in_use_is_refused(config):
    with RunFolder(config["output"]).locked():
        assert "another run" in refusal("output-in-use", train, config)
    Path(config["output"], "config.yaml").write_text("mine: true")
    assert "would be overwritten" in refusal("output-in-use", train, config)
    assert snapshot(config["output"]) == {Path(config["output"], "config.yaml"): b"mine: true"}
