import json
import sys
from pathlib import Path

import pytest
import yaml

from pooled import free_port
from running import Heard, refusal, summary, train


def written(path, values):
    path.write_text(json.dumps(values, indent=1) if path.suffix == ".json" else yaml.safe_dump(values))
    return path


@pytest.mark.drill("C1")
@pytest.mark.slow
def test_a_switch_that_would_leave_launched_ranks_idle(config, start):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", f"--master-port={free_port()}"]
    assert start("parallel.engine=single", launcher=[*torchrun, "-m", "surefit"]).status() != 0
    found = summary(config["output"])["diagnosis"]
    assert found["code"] == "bad-layout"
    assert "would leave 1 of 2 ranks idle" in found["message"]
    assert not Path(config["output"], "metrics.jsonl").exists()


@pytest.mark.drill("C2")
def test_files_that_disagree(config, tmp_path):
    deepspeed = {"train_batch_size": 32, "gradient_accumulation_steps": 16, "bf16": {"enabled": True}}
    accelerate = {"deepspeed_config": {"gradient_accumulation_steps": 4}}
    config["parallel"] = {
        "deepspeed_config": str(written(tmp_path / "ds.json", deepspeed)),
        "accelerate_config": str(written(tmp_path / "accelerate.yml", accelerate)),
    }
    text = refusal("bad-config", train, written(tmp_path / "run.yml", config))
    for said in (
        "accelerate.yml line 2: deepspeed_config.gradient_accumulation_steps is 4",
        "ds.json line 3: gradient_accumulation_steps is 16",
        "train.batch_size is 4",
        "ds.json line 2: train_batch_size is 32",
        "train.precision is fp32",
        "ds.json line 5: bf16.enabled is True",
    ):
        assert said in text


@pytest.mark.drill("C2")
def test_what_auto_in_a_file_became_is_shown(config, tmp_path):
    file, heard = written(tmp_path / "ds.json", {"train_batch_size": "auto", "gradient_clipping": "auto"}), Heard()
    train(config, f"parallel.deepspeed_config={file}", heard=heard)
    assert "train_batch_size: auto follows train.batch_size, which is 4" in heard.notes
    assert "gradient_clipping: auto follows optimizer.clip, which is 1.0" in heard.notes


@pytest.mark.drill("C4")
def test_misspelt_keys_in_two_files(config, tmp_path):
    deepspeed, heard = {"zero_optimisation": {"stage": 2}, "steps_per_print": 5}, Heard()
    config |= {
        "adapter": {"droput": 0.1},
        "parallel": {"deepspeed_config": str(written(tmp_path / "ds.json", deepspeed))},
    }
    text = refusal("bad-config", train, written(tmp_path / "run.yml", config), heard=heard)
    for said in (
        "run.yml line 2",
        "did you mean adapter.dropout?",
        "ds.json line 2",
        "did you mean zero_optimization?",
    ):
        assert said in text
    assert "not needed, since every step is logged: steps_per_print" in heard.notes
