import resource
from pathlib import Path

import pytest
import torch
import yaml

import surefit
from surefit.distributed.optim import state_dict
from surefit.models.language_model import LanguageModel

import tiny
from running import (
    LAYOUTS,
    Heard,
    assert_same_run,
    command,
    metrics,
    refusal,
    snapshot,
    summary,
    train,
    write_rows,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.weight_decay=0.1"],
        ["optimizer.name=adamw_8bit"],
        ["optimizer.name=adafactor"],
        ["optimizer={name: sgd, momentum: 0.9, lr: 0.1}"],
        ["train.precision=fp16", "train.batch_size=1", "data.max_length=60", "data.overlong=truncate"],
        ["adapter={dropout: 0.3}", "model.quantize=int8"],
        ["adapter={}", "data.chat_template=chatml", "data.stream=true"],
    ],
    ids=" ".join,
)
def test_it_leaves_no_trace(config, model, tmp_path, overrides):
    settings = f"model.name={model(dropout=0.2)}", *overrides
    train(config, *settings)
    assert_same_run(
        config["output"], train(config, *settings, "checks.rehearsal=false", f"output={tmp_path / 'b'}").output
    )
    assert not list(Path(config["output"]).glob(".rehearsal*"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_leaves_no_trace_on_ranks(config, model, ranks, tmp_path, layout):
    settings = f"model.name={model(dropout=0.2)}", "train.precision=bf16", "train.steps=2", LAYOUTS[layout]
    ranks(2).train(config, *settings)
    ranks(2).train(config, *settings, "checks.rehearsal=false", f"output={tmp_path / 'without'}")
    assert_same_run(config["output"], tmp_path / "without")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [["train.epochs=3"], ["train.steps=5", "adapter.type=prompt"], ["train.epochs=2", "train.batch_tokens=400"]],
    ids=" ".join,
)
@pytest.mark.parametrize("budget", [1, 250, 9999])
def test_no_micro_batch_of_the_run_is_larger_than_the_rehearsals(config, tmp_path, overrides, budget):
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [9] * (2 + 37 * n % 190)} for n in range(23)])
    heard, sizes = Heard(), {False: [], True: []}

    def note(module, arguments):
        if isinstance(module, LanguageModel) and module.training:
            sizes["plan:" in heard.notes].append(
                [example.tokens + module.inputs.added_tokens for example in arguments[0]]
            )

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(config, f"data.train={rows}", f"train.micro_batch_tokens={budget}", *overrides, heard=heard)
    assert max(map(max, sizes[False])) == max(map(max, sizes[True]))
    assert max(map(sum, sizes[False])) >= max(map(sum, sizes[True])) - 1 - 20 * ("adapter.type=prompt" in overrides)


def test_a_save_that_does_not_load_back_is_found(config, monkeypatch):
    monkeypatch.setattr(
        state_dict.TensorShard, "__new__", lambda kind, *given: tuple.__new__(kind, (*given[:2], given[2] * 0.5))
    )
    assert "loaded back" in refusal("bad-checkpoint", train, config)
    assert summary(config["output"])["status"] == "refused"


@pytest.mark.slow
def test_check_returns_the_plan_and_leaves_nothing(config):
    config["watchdog"] = {"enabled": False}
    config["train"] = {"epochs": 2, "batch_size": 8, "save_every": 2, "keep_checkpoints": 2, "precision": "fp32"}
    plan = surefit.check(config)
    assert not Path(config["output"]).exists()
    output = train(config).output
    lines = metrics(output)
    assert (plan.steps, plan.tokens) == (len(lines), sum(line["tokens"] for line in lines))
    checkpoint, model = (sum(map(len, snapshot(output / name).values())) for name in ("checkpoints/step-18", "model"))
    assert plan.disk == pytest.approx(3 * checkpoint + model, rel=0.05)
    assert plan.memory["weights"] == 4 * tiny.load(config["model"]["name"]).num_parameters()
    before = snapshot(output)
    assert surefit.check(config).steps == 0
    assert surefit.check(config | {"train": config["train"] | {"epochs": 3}}).steps == 9
    assert snapshot(output) == before


@pytest.mark.slow
def test_the_command_refuses_what_would_fail_at_the_first_save_and_then_passes(config, tmp_path):
    (tmp_path / "run.yml").write_text(yaml.safe_dump(config))
    small = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2)}
    refused = command("check", tmp_path / "run.yml", **small)
    assert (refused.returncode, summary(config["output"])["diagnosis"]["code"]) == (2, "cannot-write"), refused.stderr
    passed = command("check", tmp_path / "run.yml", "adapter.rank=1", **small)
    assert [line.partition(":")[0] for line in passed.stdout.splitlines()] == ["plan", "memory", "disk", "time"]
    assert "⟦" in passed.stderr
    assert "arning" not in passed.stderr
    assert (passed.returncode, snapshot(config["output"])) == (0, {})
