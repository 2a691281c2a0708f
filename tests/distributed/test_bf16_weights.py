"""Full training with weights in bf16, whose updates are rounded stochastically."""

import json
from pathlib import Path

import pytest
import torch

from surefit.config import OptimizerConfig, load_config
from surefit.distributed.engines.specs import check_world_size
from surefit.distributed.optim import chunked
from surefit.distributed.optim.build import build_optimizer
from surefit.kernels.stochastic_round import copy_unbiased
from surefit.models import hardware

import tiny
from running import (
    Heard,
    assert_same_run,
    invoked,
    metrics,
    prepared,
    refusal,
    summary,
    train,
    trainer_of,
    weights,
    write_rows,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IN_BF16 = "train.precision=bf16", "train.weight_precision=bf16"
OPTIMIZERS = {
    "adamw": {},
    "paged": {"paged": True},
    "adamw_8bit": {"name": "adamw_8bit"},
    "adafactor": {"name": "adafactor"},
    "sgd": {"name": "sgd"},
    "momentum": {"name": "sgd", "momentum": 0.5},
}
LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def config(config, tmp_path):
    """Short rows, since most processors emulate bf16."""
    rows = [{"instruction": question, "output": answer} for question, answer in tiny.ANSWERS.items()]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows), "chat_template": "none"}
    return config | {"data": data, "train": {"steps": 3, "batch_size": 2, "precision": "fp32", "device": "cpu"}}


def stepped(start, gradients, **settings):
    weight = torch.nn.Parameter(start.clone())
    optimizer = build_optimizer({"w": weight}, {"w": tuple(weight.shape)}, OptimizerConfig(**settings))
    for gradient in gradients:
        weight.grad = gradient.to(weight)
        optimizer.step()
    return weight.detach(), optimizer.state[weight]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_far_below_a_step_of_bf16_add_up_as_in_fp32(name, device, monkeypatch):
    """Between 1 and 2 a step of bf16 is 1/128, which is 39 times this rate."""
    monkeypatch.setattr(chunked, "PIECE_ELEMENTS", 24 * chunked.BLOCK)
    torch.manual_seed(0)
    start = ((1.25 + torch.rand(100, 128) / 2) * torch.randn(100, 128).sign()).bfloat16().to(device)
    direction = torch.randn(100, 128, device=device).sign()
    settings = OPTIMIZERS[name] | {"lr": 2e-4, "weight_decay": 0.2}
    exact, rounded = (stepped(each, [direction] * 100, **settings)[0] for each in (start.float(), start))
    assert rounded.dtype == torch.bfloat16
    wanted, found = exact - start.float(), rounded.float() - start.float()
    assert torch.equal((start.float() + wanted / 100).bfloat16(), start)  # to the nearest, all would be lost
    for along, tolerance in ((direction, 0.03), (start.sign(), 0.08)):  # the gradient's part, and the decay's
        assert float((found * along).mean()) == pytest.approx(float((wanted * along).mean()), rel=tolerance)
    assert (found - wanted).std() < 1.1 * (wanted.abs().mean() / 128).sqrt()


@pytest.mark.parametrize("device", DEVICES)
def test_a_second_moment_in_bf16_decays_by_less_than_its_own_step(device):
    torch.manual_seed(0)
    start = torch.ones(64, 64, device=device)
    gradients = [start] + [start * 0] * 300
    exact, rounded = (stepped(each, gradients, lr=1e-4)[1] for each in (start, start.bfloat16()))
    assert (rounded["exp_avg_sq"].dtype, rounded["step"]) == (torch.bfloat16, 301)
    assert float(rounded["exp_avg_sq"].float().mean()) == pytest.approx(float(exact["exp_avg_sq"].mean()), rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_rounding_keeps_exact_values_and_hides_no_nan(device):
    exact = torch.tensor([0.0, -1.5, 2.0**-100, torch.inf, -torch.inf], device=device).repeat(1000)
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7FC00000], dtype=torch.int32, device=device).view(torch.float32)
    found = torch.empty(5003, dtype=torch.bfloat16, device=device)
    copy_unbiased(found, torch.cat([exact, nans]))
    assert torch.equal(found[:5000].float(), exact)
    assert not found[5000:].isfinite().any()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "name"), [("llama", "adamw"), ("qwen2", "adamw_8bit"), ("gpt2", "adafactor")])
def test_a_resumed_run_is_the_unbroken_one_and_exports_bf16(config, model, tmp_path, kind, name, device):
    settings = f"model.name={model(kind)}", *IN_BF16, f"optimizer.name={name}", f"train.device={device}"
    unbroken = train(config, *settings, f"output={tmp_path / 'unbroken'}", "checks.rehearsal=false").output
    with pytest.raises(KeyboardInterrupt):
        train(config, *settings, heard=Heard(terminate_at=2))
    train(config, *settings, "checks.rehearsal=false")
    if device == "cpu":
        assert_same_run(config["output"], unbroken)
    assert metrics(config["output"], "loss") == pytest.approx(metrics(unbroken, "loss"), rel=1e-2)
    assert {tensor.dtype for tensor in weights(unbroken).values()} == {torch.bfloat16}
    assert tiny.load(Path(unbroken, "model")).dtype == torch.bfloat16


def test_a_run_learns_as_in_fp32_and_moves_between_the_two(config, tmp_path):
    settings = "train.precision=bf16", "train.steps=6", "checks.rehearsal=false"
    wide = train(config, *settings, f"output={tmp_path / 'wide'}").output
    for stop_at, held_in in ((2, "fp32"), (4, "bf16")):
        with pytest.raises(KeyboardInterrupt):
            train(config, *settings, f"train.weight_precision={held_in}", heard=Heard(terminate_at=stop_at))
    train(config, *settings)
    assert metrics(config["output"], "loss") == pytest.approx(metrics(wide, "loss"), rel=3e-3)
    assert {tensor.dtype for tensor in weights(config["output"]).values()} == {torch.float32}


def test_progress_in_fp32_survives_loading_into_bf16():
    torch.manual_seed(0)
    found = torch.empty(100_000, dtype=torch.bfloat16)
    copy_unbiased(found, torch.full((100_000,), 1.001))
    assert float(found.double().mean()) == pytest.approx(1.001, abs=5e-5)


def test_ppo_trains_a_policy_in_bf16_beside_its_value_head(on_prompts):
    settings = "objective.type=ppo", "objective.max_new_tokens=4", "train.steps=1", "data.eval=null"
    assert train(on_prompts, *IN_BF16, *settings, "checks.rehearsal=false").status == "done"
    assert {tensor.dtype for tensor in weights(on_prompts["output"]).values()} == {torch.bfloat16}


def test_weights_that_only_decay_are_found_to_be_still(config):
    settings = *IN_BF16, "optimizer={name: sgd, lr: 1, clip: 1.0e-14, weight_decay: 0.01}"
    assert "have not moved" in refusal("weights-still", train, config, *settings, "checks.rehearsal=false")


def test_auto_takes_bf16_only_where_fp32_does_not_fit(config, monkeypatch):
    settings = "train={precision: bf16, device: cpu, steps: 1, batch_size: 2}", "model.init=random"
    roomy = trainer_of(prepared(config, *settings, "train.recompute=true", "train.micro_batch_tokens=128"))
    assert {weight.dtype for weight in roomy.model.trainable().values()} == {torch.float32}
    monkeypatch.setattr(hardware, "host_memory", lambda: sum(roomy.config.memory.footprint.device.values()) - 1000)
    heard = Heard()
    train(config, *settings, "train.recompute=true", "train.micro_batch_tokens=128", heard=heard)
    assert "held in bf16" in heard.notes
    assert summary(config["output"])["definition"]["config"]["train"]["weight_precision"] == "bf16"
    assert {tensor.dtype for tensor in weights(config["output"]).values()} == {torch.bfloat16}


@pytest.mark.parametrize(("gpus", "memory", "held_in"), [(1, 80, "bf16"), (1, 180, "fp32"), (8, 80, "fp32")])
def test_an_8b_model_fits_one_card_of_80_gb_in_full(tmp_path, gpus, memory, held_in):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    settings = "adapter=null", "optimizer.name=adamw", "train.precision=bf16", "parallel.offload=none"
    result = invoked("plan", tmp_path, f"--gpus={gpus}", f"--gpu-memory={memory}GB", "--json", *settings)
    best = next(row for row in map(json.loads, result.stdout.splitlines()) if row["fits"])
    assert best["config"]["train.weight_precision"] == held_in
    assert sum(best["device"].values()) < 0.92 * memory * 1e9
    if held_in == "bf16":
        state = [best["device"][part] / 8.03e9 for part in ("weights", "gradients", "optimizer")]
        assert state == pytest.approx([2, 2, 4], rel=1e-3)


def test_where_bf16_weights_cannot_be_had_they_are_refused(config):
    assert "an adapter stays in fp32" in refusal("bad-config", train, config, *IN_BF16, "adapter={}")
    assert "need precision bf16" in refusal("bad-config", train, config, "train.weight_precision=bf16")
    assert "FSDP2 keeps" in refusal("bad-layout", train, config, *IN_BF16, "parallel.engine=fsdp")
    assert "on 2 ranks" in refusal("bad-layout", check_world_size, load_config(config, IN_BF16), 2)
