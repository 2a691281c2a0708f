"""Frozen weights, rates by name, noise, paging, random starts, adapters' targets, cadences and DeepSpeed's tuning."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from surefit.checkpoint.store import CheckpointStore
from surefit.config import OptimizerConfig, load_config
from surefit.models.neftune import NEFTune
from surefit.training.lr_schedule import learning_rate

import tiny
from running import (
    LAYOUTS,
    Heard,
    assert_like_run,
    assert_same_run,
    covering,
    metrics,
    prepared,
    refusal,
    train,
    weights,
)

TOGETHER = [
    "model.frozen=[embed_tokens, layers.0.mlp]",
    "optimizer.lr_factors={self_attn: 0.25}",
    "optimizer.paged=true",
    "objective.embedding_noise=5",
]


def moved(config):
    start = load_file(Path(config["model"]["name"], "model.safetensors"))
    return {name: float((tensor - start[name]).abs().max()) for name, tensor in weights(config["output"]).items()}


def test_only_what_is_trainable_and_not_frozen_moves(config):
    train(config, r"model.trainable=['layers\.1\.', ^lm_head]", "model.frozen=norm")
    changes = moved(config)
    wanted = {name for name in changes if ("layers.1." in name or "lm_head" in name) and "norm" not in name}
    assert {name for name, change in changes.items() if change} == wanted


def test_a_tied_weight_goes_by_either_name(config, model):
    config["model"] = {"name": model("qwen2"), "trainable": "^lm_head"}
    train(config)
    assert [name for name, change in moved(config).items() if change] == ["model.embed_tokens.weight"]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.frozen=attn_layer", "attn_layer in model.frozen matches no weight"),
        ("model.frozen=weight", "no weight is left"),
        ("model.trainable='('", "should be a regular expression"),
        ("optimizer.lr_factors={lora_B: 16}", "lora_B in optimizer.lr_factors matches no weight"),
        ("optimizer={schedule: constant, min_lr_ratio: 0.1}", "does not use min_lr_ratio"),
        ("optimizer.warmup_steps=1 epoch", "a share of the run as 10%"),
        ("train.save_every=0.5", "a whole number of steps above 0"),
    ],
)
def test_a_setting_that_could_not_act_is_refused(config, override, cause):
    assert cause in refusal("bad-config", train, config, override)


def test_lora_plus_moves_b_further(config):
    """Adam's first step moves each weight that has a gradient by the rate."""
    train(config, "adapter.type=lora", "train.steps=1", "optimizer.lr=1e-3", "optimizer.lr_factors={lora_B: 16}")
    steps = [float(tensor.abs().max()) for name, tensor in weights(config["output"]).items() if "lora_B" in name]
    assert steps == pytest.approx([0.016] * 14, rel=1e-3)


def test_noise_has_neftunes_size_and_is_not_in_evaluation(config, tmp_path):
    examples = list(prepared(config).corpus.first_examples)
    lengths = [len(example.input_ids) for example in examples]
    noise = NEFTune(5.0, 1).add_to(torch.zeros(1, sum(lengths), 64), examples, 0, packed=True)[0].split(lengths)
    assert [float(own.abs().max()) for own in noise] == pytest.approx(
        [5 / math.sqrt(n * 64) for n in lengths], rel=0.01
    )
    padded = NEFTune(5.0, 1).add_to(torch.zeros(3, max(lengths), 64), examples, 0, packed=False)
    assert torch.equal(padded[1, : lengths[1]], noise[1])
    noisy = train(config, "data.eval_share=4", "objective.embedding_noise=5").output
    plain = train(config, "data.eval_share=4", f"output={tmp_path / 'plain'}").output
    assert metrics(noisy, "eval_loss")[0] == metrics(plain, "eval_loss")[0]
    assert abs(metrics(noisy, "loss")[0] - metrics(plain, "loss")[0]) > 1e-3


@pytest.mark.parametrize(
    ("layout",), covering([("fsdp",), ("zero2",), ("zero3",), ("ddp",)], lambda name: name == "zero3")
)
def test_no_layout_or_break_changes_them(config, ranks, tmp_path, layout):
    ranks(2).train(config, *TOGETHER, LAYOUTS[layout], "train.micro_batch_tokens=100", stop_at=2)
    train(config, *TOGETHER)
    assert_like_run(config["output"], train(config, *TOGETHER, f"output={tmp_path / 'alone'}").output)


@pytest.mark.slow
def test_a_paged_optimizer_is_adamw_and_resumes_exactly(config, tmp_path):
    for name in ("adamw", "adamw_8bit"):
        own, outputs = (
            ("optimizer.schedule=constant", f"optimizer.name={name}"),
            [tmp_path / f"{name}-{n}" for n in range(3)],
        )
        train(config, *own, "optimizer.paged=true", "train.steps=1", f"output={outputs[0]}")
        for output, paged in zip(outputs, (True, True, False), strict=True):
            train(config, *own, f"optimizer.paged={paged}", f"output={output}")
        assert_same_run(*outputs[:2])
        assert_like_run(*outputs[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (
            "zero2-offload",
            "{reduce_bucket_size: 5e8, allgather_bucket_size: 100, round_robin_gradients: true, pin_memory: true}",
        ),
        (
            "zero2",
            "{contiguous_gradients: false, reduce_scatter: false, overlap_comm: true}",
        ),
        (
            "zero3",
            "{stage3_param_persistence_threshold: 1100, stage3_max_reuse_distance: 1e9, "
            "stage3_max_live_parameters: 1e9, sub_group_size: 0}",
        ),
        (
            "zero3",
            "{stage3_param_persistence_threshold: 1e6, contiguous_gradients: false, "
            "overlap_comm: true, reduce_scatter: false}",
        ),
    ],
)
def test_deepspeeds_tuning_changes_no_number(on_pairs, ranks, tmp_path, layout, options):
    """Under DPO and with a break, since both put other values into the weights."""
    tuned = LAYOUTS[layout], f"parallel.zero_options={options}"
    ranks(2).train(on_pairs, *tuned, stop_at=1)
    ranks(2).train(on_pairs, *tuned)
    assert_like_run(on_pairs["output"], train(on_pairs, f"output={tmp_path / 'alone'}").output, least=0.1)


def test_a_random_start_needs_no_weights_and_is_the_same_on_any_layout(config, ranks, tmp_path):
    base = Path(tiny.save("llama", tmp_path / "base"))
    (base / "model.safetensors").unlink()
    config["model"] = {"name": str(base), "init": "random"}
    ranks(2).train(config, LAYOUTS["fsdp"])
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'alone'}").output)
    assert metrics(config["output"], "loss")[0] == pytest.approx(math.log(tiny.VOCABULARY), abs=0.3)


@pytest.mark.parametrize("adapter", ["null", "{type: lora}"])
def test_mxfp4_weights_are_widened(config, tmp_path, adapter):
    base = Path(tiny.save("gpt_oss", tmp_path / "base"))
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(tensors, base / "model.safetensors")
    stored = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (base / "config.json").write_text(json.dumps(stored))
    train(config, f"model.name={base}", f"adapter={adapter}", "data.shuffle=false")
    plain = tiny.load(base, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.float32).float()
    first = prepared(config, "data.shuffle=false").corpus.steps.examples(1)
    assert metrics(config["output"], "loss")[0] == pytest.approx(tiny.plain_loss(plain, first)[0].item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "found"),
    [
        ("{targets: peft-default}", "2 q_proj, 2 v_proj"),
        ("{targets: '.*0.self_attn.[qk]_proj'}", "1 q_proj, 1 k_proj"),
        ("{targets: [o_proj, up_proj], layers: 1}", "1 o_proj, 1 up_proj"),
        ("{targets: [all-linear, lm_head], layers: [0]}", "1 up_proj, 1 down_proj, 1 lm_head"),
    ],
)
def test_targets(config, tmp_path, adapter, found):
    heard = Heard()
    train(config, f"adapter={adapter}", "train.steps=1", heard=heard)
    assert f"{found}\n" in heard.notes
    continued = f"adapter.init_from={config['output']}/model", f"output={tmp_path / 'next'}"
    assert (
        weights(train(config, f"adapter={adapter}", *continued, "train.steps=1").output).keys()
        == weights(config["output"]).keys()
    )


def test_rope_settings_in_their_older_spelling_keep_the_rest(config):
    text = prepared(config, "model.config={rope_scaling: {type: linear, factor: 2.0}}").architecture.text
    assert (text.rope_parameters["rope_type"], text.rope_parameters["rope_theta"]) == ("linear", 10000.0)


def test_cadences_in_epochs_and_shares(config):
    config["data"] |= {"train": {"path": str(tiny.ORDERS), "split": "train[:14]"}, "eval_share": 2}
    config["train"] = {"epochs": 2, "batch_size": 4, "save_every": "1 epoch", "eval_every": "30%"}
    train(config)
    assert CheckpointStore(Path(config["output"], "checkpoints")).steps() == [3, 6]
    assert [line["step"] for line in metrics(config["output"]) if "eval_loss" in line] == [0, 2, 4, 6]
    assert load_config(Path(config["output"], "config.yaml")).train.save_every == 3


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}, {"min_lr_ratio": 0.1}),
        ("warmup_stable_decay", {"num_decay_steps": 8}, {"decay_steps": "20%"}),
        (
            "warmup_stable_decay",
            {"num_stable_steps": 10, "num_decay_steps": 8, "min_lr_ratio": 0.2},
            {"decay_steps": 8, "decay_end": 22, "min_lr_ratio": 0.2},
        ),
    ],
)
def test_after_the_warmup_a_schedule_is_transformers_own(name, theirs, ours):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (factor,) = transformers.get_scheduler(name, optimizer, 4, 40, theirs).lr_lambdas
    config = OptimizerConfig(lr=1.0, warmup_steps="10%", **ours)
    expected = [0.25, 0.5, 0.75, 1, *map(factor, range(4, 40))]
    assert [learning_rate(config, step, 40) for step in range(1, 41)] == pytest.approx(expected)
