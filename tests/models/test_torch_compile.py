"""Compiled kernels against the same kernels as they are written, and what a GPU's step must not do."""

import pytest
import torch

from surefit.kernels.torch_compile import compiling

from running import prepared, refusal, train, trainer_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def off_afterwards():
    yield
    compiling.on = False


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_steps_are_the_same(config, device):
    def steps(compile):
        ready = prepared(config, f"train.device={device}", f"train.compile={compile}")
        run = trainer_of(ready)
        assert run.config.train.compile == compiling.on == (compile == "true")
        found = [run.objective.step(ready.corpus.steps.examples(step), 1e-3) for step in (1, 2)]
        return [each[name] for each in found for name in ("loss", "grad_norm")]

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert steps("true") == pytest.approx(steps("auto"), rel=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


@pytest.mark.slow
def test_a_run_that_asks_for_it_stops_without_a_compiler(config, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    text = refusal("cannot-run", train, config, "train.compile=true", "train.device=cpu", "watchdog.enabled=true")
    assert "cannot be compiled" in text


@pytest.mark.gpu
@pytest.mark.parametrize("adapter", ["null", "{rank: 4}"])
def test_a_micro_batch_does_not_wait_for_the_gpu(config, adapter):
    ready = prepared(config, "train.device=cuda", "train.precision=bf16", f"adapter={adapter}")
    model, examples = trainer_of(ready).model.train(), ready.corpus.steps.examples(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(examples).total
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
