"""Under sharding, no rank holds the whole model: not in loading, saving, resuming or exporting."""

import re
import sys
from itertools import product
from pathlib import Path

import pytest
from transformers.modeling_utils import caching_allocator_warmup

from surefit.models.sharded_loading import ShardedLoader

import tiny
from running import LAYOUTS, write_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

WIDE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24}
EXPERTS = WIDE | {"intermediate_size": 1024}


def resident(pid, which):
    return int(re.search(rf"{which}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "kind", "method"),
    [*product(["fsdp", "zero3"], ["llama", "mixtral"], ["lora"]), ("fsdp", "llama", "full"), ("ddp", "llama", "lora")],
)
def test_a_ranks_memory_grows_by_less_than_the_model(config, model, ranks, tmp_path, layout, kind, method):
    config["data"] = {"train": write_rows(tmp_path / "short.jsonl", [{"text": "one latte"}] * 3)}
    settings = LAYOUTS[layout], "optimizer.name=sgd", "adapter={rank: 1}" if method == "lora" else "adapter=null"
    pool, folder = ranks(3), model(kind, **EXPERTS if kind == "mixtral" else WIDE)
    pool.train(config, *settings, "train.steps=1", f"model.name={model(kind)}", f"output={tmp_path / 'warm-up'}")
    before = [resident(pid, "VmRSS") for pid in pool.pids]
    for pid in pool.pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    pool.train(config, *settings, "train.steps=2", f"model.name={folder}")  # ZeRO-3 prefetches from the second
    growth = max(resident(pid, "VmHWM") - start for pid, start in zip(pool.pids, before, strict=True))
    size = Path(folder, "model.safetensors").stat().st_size * (2 if method == "full" else 1)  # with gradients
    # A rank's part is a third. Gathered blocks, and the holes that they leave in the heap, add 0.25 to 0.43. Experts
    # under ZeRO-3 add the least, so that case also shows whether the part is held twice while the export is reloaded.
    most = 0.72 if (layout, kind) == ("zero3", "mixtral") else 0.85
    assert growth / size > 1 if layout == "ddp" else growth / size < most, growth / size


def test_no_room_is_reserved_on_the_device_for_the_whole_model(model):
    """On a device that this machine lacks, any allocation fails."""
    network = tiny.load(model())
    everywhere = dict.fromkeys(network.state_dict(), "xla")
    with pytest.raises(RuntimeError, match="XLA"):
        caching_allocator_warmup(network, everywhere, None)
    with ShardedLoader(enabled=True).loading(tiny.VOCABULARY):
        caching_allocator_warmup(network, everywhere, None)
