"""What `auto` makes of GPUs that this machine lacks: old ones, shared ones, and ones whose driver is too old."""

from pathlib import Path

import pytest
import torch

from surefit.commands.generate import hardware_for
from surefit.config import ModelConfig, load_config
from surefit.launcher import topology
from surefit.models import hardware
from surefit.models.sharded_loading import ShardedLoader
from surefit.training.trained_model import TrainedModel

from running import Heard, altered, metrics, refusal, train

AS_ON_A_T4 = """
from surefit.models import hardware

hardware._has_bf16, hardware._has_fp16 = lambda device: False, lambda device: True
"""


@pytest.fixture
def as_on_a_t4(config, monkeypatch):
    monkeypatch.setattr(hardware, "_has_bf16", lambda device: False)
    monkeypatch.setattr(hardware, "_has_fp16", lambda device: True)
    config["train"]["precision"] = "auto"
    return config


def scaled(tmp_path, factor):
    return altered(tmp_path, lambda tensors: tensors["model.layers.1.post_attention_layernorm.weight"].mul_(factor))


@pytest.mark.parametrize(("capability", "is_fast"), [((7, 5), True), ((6, 0), True), ((6, 1), False), ((3, 7), False)])
def test_the_cards_that_are_faster_in_fp16(monkeypatch, capability, is_fast):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware._has_fp16(torch.device("cuda", 0)) == is_fast


def test_a_model_that_fits_fp16_trains_in_it(as_on_a_t4):
    run = train(as_on_a_t4, heard=(heard := Heard())).output
    assert (load_config(run / "config.yaml").train.precision, "restarting" in heard.notes) == ("fp16", False)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "adapter"), [(3e3, "null"), (1e6, "{}")], ids=["an activation", "a weight"])
def test_a_model_that_overflows_trains_in_fp32(as_on_a_t4, tmp_path, factor, adapter):
    settings, heard = (scaled(tmp_path, factor), f"adapter={adapter}"), Heard()
    run = train(as_on_a_t4, *settings, heard=heard).output
    assert sum("restarting" in text and "train.precision=fp32" in text for text in heard.warnings) == 1
    wide = train(as_on_a_t4, *settings, "train.precision=fp32", f"output={tmp_path / 'wide'}").output
    assert metrics(run) == metrics(wide)
    train(as_on_a_t4, *settings, "train.steps=4", heard=(later := Heard()))
    assert (later.steps, "restarting" in later.notes) == ([4], False)


@pytest.mark.parametrize(("precision", "is_emulated"), [("bf16", True), ("fp16", False), ("fp32", False)])
def test_a_t4_emulates_bf16(as_on_a_t4, precision, is_emulated):
    assert hardware.Hardware(torch.device("cuda", 0), precision).is_emulated == is_emulated


@pytest.mark.slow
def test_the_supervisor_restarts_in_fp32_too(config, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_A_T4)  # A rank runs this before it chooses its precision.
    monkeypatch.syspath_prepend(tmp_path)
    settings = "train.precision=auto", "watchdog.enabled=true"
    run = train(config, scaled(tmp_path, 3e3), *settings, heard=(heard := Heard())).output
    assert "fp16 has overflowed (model.layers.1.mlp.down_proj" in heard.notes
    assert (heard.steps, load_config(run / "config.yaml").train.precision) == ([1, 2, 3], "fp32")


@pytest.mark.parametrize(("trained_in", "answers_in"), [("fp16", "fp16"), ("bf16", "fp32"), (None, "fp32")])
def test_a_model_answers_in_fp16_only_if_it_is_known_to_fit(as_on_a_t4, model, trained_in, answers_in):
    assert hardware_for(TrainedModel(model(), ModelConfig(name=model()), precision=trained_in)).precision == answers_in


def test_gpus_that_torch_counts_and_cannot_start_are_not_passed_over(config, monkeypatch, tmp_path):
    monkeypatch.setattr(topology, "GPU_DRIVERS", [Path(tmp_path)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert topology.local_processes(load_config(config, ["train.device=auto"])) == 1
    assert "has 8 GPUs" in refusal("no-device", train, config, "train.device=auto")
    assert hardware.device_kind("cpu") == "cpu"


@pytest.mark.parametrize(("others", "ours", "left"), [(0, 0, 80), (0, 30, 80), (50, 0, 29), (50, 10, 29)])
def test_what_other_processes_hold_of_a_gpu_is_not_planned_with(monkeypatch, others, ours, left):
    """Our own context takes 1 GiB."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((79 - others - ours) << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: ours << 30)
    assert hardware.Hardware(torch.device("cuda", 0), "bf16").memory == left << 30


def test_sharded_loading_skips_the_allocators_warmup_and_no_later_allocation():
    def buffer():
        return torch.empty(1 << 20, dtype=torch.float16, device="cpu")

    weight = torch.nn.Parameter(torch.zeros(4))
    weight._is_hf_initialized = True  # transformers marks what it has read from the files
    with ShardedLoader(enabled=True).loading(100):
        assert buffer().is_meta and not torch.empty(8, 8, dtype=torch.float16, device="cpu").is_meta
        torch.nn.Module().weight = weight
        assert not buffer().is_meta
