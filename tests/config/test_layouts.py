import pytest

from surefit.config import load_config
from surefit.distributed.engines.specs import layout_faults

from running import refusal, summary, train


@pytest.mark.parametrize(
    ("asked", "nearest", "advice"),
    [
        ("parallel={engine: ddp, offload: all}", "parallel.engine=fsdp", "parallel.engine to fsdp"),
        ("parallel={engine: single, offload: optimizer}", "parallel.engine=deepspeed", "parallel.engine to deepspeed"),
        ("parallel={engine: fsdp, offload: optimizer}", "parallel.offload=all", "parallel.offload to all"),
        ("parallel={zero_stage: 2, offload: all}", "parallel.offload=optimizer", "parallel.offload to optimizer"),
        ("parallel={engine: fsdp, zero_stage: 2}", "parallel.engine=deepspeed", "parallel.engine to deepspeed"),
        ("parallel={engine: ddp, zero_stage: 3}", "parallel.engine=deepspeed", "parallel.engine to deepspeed"),
        ("parallel={engine: deepspeed, shard_across: 2}", "parallel.engine=fsdp", "parallel.engine to fsdp"),
        ("parallel.zero_stage=1;optimizer.name=adafactor", "parallel={engine: fsdp}", "parallel.engine to fsdp"),
        ("parallel.engine=fsdp;model.quantize=int8;adapter={}", "model.quantize=nf4", "model.quantize to nf4"),
        ("parallel.engine=deepspeed;model.quantize=nf4;adapter.dora=true", "parallel.zero_stage=2", "zero_stage 2"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_at_once_with_what_works(config, asked, nearest, advice):
    config["model"]["name"] = "no/such-model"
    assert advice in refusal("bad-layout", train, config, *asked.split(";"))
    assert summary(config["output"])["status"] == "refused"
    assert not list(layout_faults(load_config(config, [*asked.split(";"), nearest])))


@pytest.mark.parametrize(
    ("keys", "engine"),
    [
        ("{}", "auto"),
        ("{zero_stage: 2}", "deepspeed"),
        ("{zero_stage: 3}", "deepspeed"),
        ("{zero_stage: 3, offload: all}", "deepspeed"),
        ("{offload: optimizer}", "deepspeed"),
        ("{offload: all}", "fsdp"),
    ],
)
def test_a_key_of_one_engine_chooses_it(config, keys, engine):
    assert load_config(config, [f"parallel={keys}"]).parallel.named_engine == engine


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("parallel.processes=0", "greater than 0"),
        ("parallel.processes=5000", "64"),
        ("parallel.rendezvous=node1", "HOST:PORT"),
        ("parallel.rendezvous=node1:99999", "HOST:PORT"),
        ("parallel.rendezvous=node1:29500", "no effect on one machine"),
        ("parallel.machines=2", "need parallel.rendezvous and parallel.machine_rank"),
        ("parallel.machine_rank=1", "machines is 1"),
        ("parallel.deepspeed_config=ds.json", "cannot read ds.json"),
        ("watchdog={enabled: false, restarts: 1}", "no effect"),
    ],
)
def test_a_wrong_launch_setting_is_named(config, override, cause):
    assert cause in refusal("bad-config", train, config, override)


def test_an_override_of_the_engine_replaces_the_files_keys_for_another(config):
    config["parallel"] = {"engine": "deepspeed", "zero_stage": 2}
    assert load_config(config, ["parallel.engine=fsdp"]).parallel.zero_stage == 3
    assert load_config(config, ["parallel.engine=deepspeed"]).parallel.zero_stage == 2
    refusal("bad-layout", train, config, "parallel.zero_stage=1", "parallel.engine=fsdp")
