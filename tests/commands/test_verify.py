from pathlib import Path

import pytest

from running import LAYOUTS

TWO = "parallel.processes=2"


@pytest.mark.slow
def test_a_sound_layout_passes_with_dropout_in_its_config_and_leaves_nothing(config, model, start):
    config["model"]["name"] = model("t5", dropout=0.3)
    run = start(
        LAYOUTS["zero3"],
        TWO,
        "adapter.dropout=0.3",
        "data.eval_share=4",
        "eval.track=true",
        "--layers=1",
        verb="verify",
    )
    assert run.status() == 0, run.stderr
    assert "only the first 1 of 2 layers" in run.stderr
    assert len(run.stdout.splitlines()) == 1 + 3 + 3
    assert "the tolerance is 1e-04" in run.stdout
    assert not list(Path(config["output"]).parent.glob("run*/"))


@pytest.mark.slow
def test_a_wrong_engine_fails(config, start):
    faults = [(rank, "loading", 0, "wrong_engine") for rank in (0, 1)]
    run = start(LAYOUTS["fsdp"], TWO, verb="verify", faults=faults)
    assert run.status() == 3
    assert "error[layouts-differ]" in run.stderr
    assert "gradient norms differ by 1.0e+00" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["train.precision=bf16", LAYOUTS["zero3"]],
        ["optimizer.name=adamw_8bit", LAYOUTS["zero2"]],
        ["model.quantize=int8", "adapter={}", LAYOUTS["ddp"]],
        ["model.config.output_router_logits=true", LAYOUTS["fsdp"]],
    ],
    ids=" ".join,
)
def test_rounding_and_the_known_exceptions_raise_no_alarm(config, model, start, settings):
    config["model"]["name"] = model("mixtral" if "router" in settings[0] else "qwen2")
    run = start(*settings, TWO, verb="verify")
    assert run.status() == 0, run.stdout + run.stderr
