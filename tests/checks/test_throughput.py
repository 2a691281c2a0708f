import re

import pytest

from surefit.checks.throughput import warn_of_idle_gpus
from surefit.core.reporter import Reporter

from running import Heard, prepared


def warnings(config, ranks, *overrides):
    ready, heard = prepared(config, "train.device=cuda", *overrides), Heard()
    warn_of_idle_gpus(ready.config, ready.corpus.steps, ranks, Reporter([], heard))
    return heard.warnings


@pytest.mark.parametrize("batch", [{}, {"batch_tokens": 1500}], ids=str)
def test_a_small_batch_on_many_gpus_is_named_with_one_that_fills_them(config, batch):
    config["train"] = {"steps": 3} | batch
    config["data"] = {"train": [config["data"]["train"]] * 4}
    (text,) = warnings(config, 2)
    key, enough = re.search(r"(train\.\w+)=(\d+)", text).groups()
    assert not warnings(config, 2, f"{key}={int(int(enough) * 1.1)}")
    assert warnings(config, 2, f"{key}={int(int(enough) * 0.8)}")


def test_one_gpu_cpus_and_long_answers_raise_no_warning(config, on_prompts):
    assert not warnings(config, 1)
    assert not warnings(config, 8, "train.device=cpu")
    assert warnings(on_prompts, 2)
    assert not warnings(on_prompts, 2, "objective.max_new_tokens=128", "objective.group_size=8")
