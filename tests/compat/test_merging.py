import json

import pytest
import torch
import yaml

from surefit.commands.load_config import read_config
from surefit.training.lr_schedule import learning_rate

from running import SHARED, Heard, command, needs_shared, refusal


@pytest.fixture
def read(config, tmp_path):
    config["train"] = {}

    def with_file(values, *overrides, heard=None):
        (tmp_path / "ds.json").write_text(json.dumps(values, indent="\t"))
        settings = config | {"parallel": {"deepspeed_config": tmp_path / "ds.json"}}
        return read_config(settings, overrides, Heard() if heard is None else heard)

    return with_file


def test_a_deepspeed_file_sets_our_keys(read):
    offloads = {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    values = {"zero_optimization": {"stage": "3"} | offloads, "fp16": {"enabled": False}, "bf16": {"enabled": False}}
    values |= {"train_batch_size": 8, "gradient_clipping": 0.5, "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}}}
    found = read(values)
    assert (found.parallel.engine, found.parallel.offload, found.parallel.deepspeed_config) == (
        "deepspeed",
        "all",
        None,
    )
    assert (found.train.precision, found.train.batch_size, found.optimizer.clip) == ("fp32", 8, 0.5)


def test_an_override_settles_a_disagreement(read):
    heard = Heard()
    assert read({"train_batch_size": 8}, "train.batch_size=2", heard=heard).train.batch_size == 2
    assert "overrules" in heard.notes
    assert read({"zero_optimization": {"stage": 2}}, "parallel.engine=single").parallel.engine == "single"


def test_factors_that_cannot_make_the_configs_batch(read, config):
    config["train"] = {"batch_size": 8}
    assert "disagree on train.batch_size" in refusal("bad-config", read, {"gradient_accumulation_steps": 16})
    assert read({"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 2}).train.batch_size == 8


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"zero_optimization": {"stag": 2}}, "did you mean zero_optimization.stage?"),
        ({"zero_optimization": {"stage": 4}}, "less than or equal to 3"),
        ({"zero_optimization": 3}, "should be a section"),
        ({"train_batch_size": -1}, "ds.json line 2"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "disagree on train.precision"),
        ({"optimizer": {"params": {"lr": 5e-5}}}, "disagree on optimizer.lr"),
    ],
)
def test_what_cannot_be_honoured_is_refused(read, values, cause):
    assert cause in refusal("bad-config", read, values)


@needs_shared
def test_an_accelerate_file_brings_the_deepspeed_file_that_it_names(config, monkeypatch):
    monkeypatch.chdir(SHARED.parent / "cases" / "mistral-packing")
    found = read_config(config | {"train": {}}, ["parallel.accelerate_config=accelerate.yaml"], Heard())
    assert (found.parallel.engine, found.parallel.processes, found.train.precision) == ("deepspeed", 4, "bf16")


@pytest.mark.parametrize(
    ("values", "feature"),
    [
        ({"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0}}}, "the onecycle schedule"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offloading to a disk"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}}, "quantized communication"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "weight decay"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(read, values, feature):
    assert feature in refusal("unsupported", read, values)


@pytest.mark.parametrize(
    ("values", "batch"),
    [
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}, 24),
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": "auto"}, 6),
        ({"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "train_batch_size": 8}, 8),
        ({"gradient_accumulation_steps": 4}, 24),
    ],
)
def test_the_batch_on_three_ranks(read, values, batch):
    assert read(values, "parallel.processes=3").train.batch_size == batch


def test_tuning_keys_reach_only_the_stage_and_the_engine_that_read_them(read):
    zero = {"stage": 3, "reduce_bucket_size": 5e8, "max_live_parameters": "1e9", "overlap_comm": False}
    file = {"zero_optimization": zero | {"offload_param": {"device": "cpu"}}}
    options = {"reduce_bucket_size": 500_000_000, "overlap_comm": False}
    assert read(file).parallel.zero_options == options | {"stage3_max_live_parameters": 10**9}
    second = read(file, "parallel.zero_stage=2").parallel
    assert (second.zero_options, second.offload) == (options, "none")
    other = read(file, "parallel.engine=ddp").parallel
    assert (other.zero_options, other.offload) == ({}, "none")


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_max_lr": 0.01, "warmup_min_lr": 0.001}),
        ("WarmupDecayLR", {"warmup_max_lr": 0.01, "warmup_min_lr": 0.002, "total_num_steps": 16}),
        ("WarmupDecayLR", {"warmup_max_lr": 0.01, "warmup_type": "linear", "total_num_steps": 20}),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.2, "total_num_steps": 16}),
    ],
)
def test_a_scheduler_gives_deepspeeds_own_rates(read, kind, params):
    from deepspeed.runtime import lr_schedules

    ours = read({"scheduler": {"type": kind, "params": params | {"warmup_num_steps": 6}}}).optimizer
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    theirs = getattr(lr_schedules, kind)(optimizer, warmup_num_steps=6, **params)
    for step in range(1, 21):
        # No step here has a rate of 0, and decay starts from the full rate; so DeepSpeed's count is off by up to two.
        theirs.step(step if step < 6 else max(6, step - 1) - (kind == "WarmupCosineLR") * (step > 6))
        if (kind, step) != ("WarmupCosineLR", 6):
            assert learning_rate(ours, step, 20) == pytest.approx(theirs.get_lr()[0]), step


def accelerate(config, tmp_path, values, *overrides):
    (tmp_path / "accelerate.yaml").write_text(yaml.safe_dump(values))
    file = f"parallel.accelerate_config={tmp_path / 'accelerate.yaml'}"
    return read_config(config, [file, *overrides], Heard()).parallel


def test_accelerate_counts_the_processes_of_all_machines(config, tmp_path):
    values = {"distributed_type": "FSDP", "num_machines": 2, "num_processes": 8, "machine_rank": 0}
    values |= {"main_process_ip": "10.0.0.1", "main_process_port": 9999}
    values["fsdp_config"] = {"fsdp_sharding_strategy": "HYBRID_SHARD", "fsdp_offload_params": True}
    found = accelerate(config, tmp_path, values, "parallel.machine_rank=1")
    assert (found.engine, found.processes, found.machines, found.machine_rank) == ("fsdp", 4, 2, 1)
    assert (found.rendezvous, found.shard_across, found.offload) == ("10.0.0.1:9999", 4, "all")
    assert accelerate(config, tmp_path, values, "parallel.machines=1").rendezvous is None
    assert "CUDA_VISIBLE_DEVICES=2,3" in refusal("unsupported", accelerate, config, tmp_path, {"gpu_ids": "2,3"})


def test_a_plain_launch_takes_a_deepspeed_file_and_fsdp_does_not(config, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    file = f"parallel.deepspeed_config={tmp_path / 'ds.json'}"
    assert accelerate(config, tmp_path, {"distributed_type": "MULTI_GPU"}, file).engine == "deepspeed"
    text = refusal("bad-config", accelerate, config, tmp_path, {"distributed_type": "FSDP"}, file)
    assert "accelerate.yaml line 1: distributed_type is FSDP" in text and "ds.json line 1" in text
    assert accelerate(config, tmp_path, {"distributed_type": "DEEPSPEED"}).zero_stage == 2


@needs_shared
def test_every_real_file_is_accepted_or_refused_for_a_named_feature(config):
    refused = {
        "accelerate__fp8": "fp8",
        "deepspeedexamples__BingBertSquad-deepspeed_bsz24_config": "bias correction",
        "deepspeedexamples__bing_bert-deepspeed_bsz64k_lamb_config_seq128": "the lamb optimizer",
        "deepspeedexamples__tensor_parallel-hf_integration-configs-ds_config": "tensor parallelism",
        "llama-factory__ds_z2_autotp_config": "tensor parallelism",
    }
    configs, bare = SHARED.parent / "configs", config | {"train": {}, "optimizer": {}}
    for file in [*(configs / "deepspeed").iterdir(), *(configs / "accelerate").iterdir()]:
        overrides = [f"parallel.{file.parent.name}_config={file}"]
        if file.stem == "accelerate__deepspeed":  # the file that it names lies elsewhere here
            overrides.append(
                f"parallel.deepspeed_config={configs / 'deepspeed' / 'accelerate__zero_stage1_config.json'}"
            )
        if file.stem in refused:
            assert refused[file.stem] in refusal("unsupported", read_config, bare, overrides, Heard())
        else:
            found = read_config(bare, overrides, Heard())
            assert (found.parallel.engine == "deepspeed") == (
                '"stage"' in file.read_text().replace('"stage": 0', "") or "DEEPSPEED" in file.read_text()
            )


def test_convert_prints_the_keys_that_a_file_sets(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}, "steps_per_print": 5}')
    printed = command("convert", tmp_path / "ds.json", "optimizer.clip=0.5").stdout
    assert yaml.safe_load(printed) == {"optimizer": {"clip": 0.5}, "parallel": {"engine": "deepspeed", "zero_stage": 2}}
    assert "line 1: steps_per_print: not needed: every step is logged" in printed
