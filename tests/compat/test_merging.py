import json

import pytest

from surefit.api import read_config

from running import SHARED, Heard, needs_shared, refusal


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
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler is not supported"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "device is nvme, which is not supported"),
        ({"zero_optimization": {"stag": 2}}, "did you mean zero_optimization.stage?"),
        ({"gradient_accumulation_steps": 4}, "how large a whole step is"),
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
