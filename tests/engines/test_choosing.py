import pytest
import transformers

from surefit.engines.choosing import choose_layout
from surefit.models.hardware import choose_hardware
from surefit.ranks.world import World

import tiny
from running import prepared, refusal


def chosen(config, ranks, memory, *overrides):
    ready = prepared(config, *overrides)
    return choose_layout(
        ready.config, ready.architecture, choose_hardware("cpu", "fp32"), memory, World(0, ranks)
    ).engine


@pytest.mark.parametrize(
    ("ranks", "memory", "overrides", "engine"),
    [
        (1, 10**5, [], "single"),
        (2, 10**7, [], "ddp"),
        (2, 10**6, [], "fsdp"),
        (2, 10**6, ["adapter={}"], "ddp"),
        (2, 10**4, ["adapter={}", "model.quantize=nf4"], "fsdp"),
        (2, 10**4, ["adapter={}", "model.quantize=int8"], "ddp"),
    ],
)
def test_auto_shards_what_one_device_cannot_hold(config, ranks, memory, overrides, engine):
    assert chosen(config, ranks, memory, *overrides) == engine


def test_experts_that_are_separate_layers_are_named_before_any_weights_are_read(config, tmp_path):
    settings = tiny.ARCHITECTURES["t5"] | {"vocab_size": tiny.VOCABULARY, "num_sparse_encoder_layers": 1}
    transformers.AutoConfig.for_model("switch_transformers", **settings).save_pretrained(tmp_path / "switch")
    tiny.tokenizer("$A </s>").save_pretrained(tmp_path / "switch")
    config["model"]["name"] = str(tmp_path / "switch")
    assert "mlp.experts" in refusal("bad-layout", chosen, config, 2, 10**9, "parallel.engine=fsdp")
    assert chosen(config, 2, 1) == "ddp"
