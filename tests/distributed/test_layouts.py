"""Every layout gives the result of one process."""

from itertools import product

import pytest
import yaml

from surefit.core.events import Sampled

import tiny
from running import LAYOUTS, Heard, assert_like_run, command, metrics, pairwise, summary, train, write_rows

METHODS = {
    "full": ["adapter=null"],
    "lora": ["adapter={rank: 4}"],
    "qlora": ["adapter={rank: 4}", "model.quantize=nf4"],
    "prompt": ["adapter={type: prompt, virtual_tokens: 5}"],
}
SHARDED = ["fsdp", "zero3"]
QUICK = [("ddp", "full", "llama", 2), ("fsdp", "lora", "t5", 2), ("zero3", "prompt", "llama", 2)]


@pytest.mark.parametrize(
    ("layout", "method", "kind", "size"), pairwise(LAYOUTS, METHODS, ["llama", "t5"], [2, 3], quick=QUICK)
)
def test_ten_steps_match_one_process(config, model, ranks, alone, layout, method, kind, size):
    settings, heard = (f"model.name={model(kind)}", *METHODS[method]), Heard()
    ranks(size).train(config, *settings, LAYOUTS[layout], "checks.rehearsal=true", heard=heard)
    assert_like_run(config["output"], alone(*settings))
    assert min(metrics(config["output"], "grad_norm")) > config["optimizer"]["clip"]
    assert "packed micro-batches" in heard.notes
    assert not heard.warnings


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "method"), list(product(LAYOUTS, ["full", "lora"])))
def test_sgd_shows_the_scale_and_the_clipping_that_adam_would_hide(config, ranks, alone, layout, method):
    settings = "optimizer={name: sgd, lr: 2, momentum: 0.5, clip: 0.1}", "train.steps=4", *METHODS[method]
    ranks(3).train(config, *settings, LAYOUTS[layout])
    assert_like_run(config["output"], alone(*settings), 1e-5)


@pytest.mark.parametrize(
    ("kind", "layout", "method"),
    pairwise(tiny.ARCHITECTURES, ["ddp", *SHARDED], ["full", "lora"]),
)
def test_every_architecture_with_recomputation(config, model, ranks, alone, kind, layout, method):
    settings = f"model.name={model(kind)}", "train.steps=3", "train.recompute=true", *METHODS[method]
    ranks(2).train(config, *settings, LAYOUTS[layout])
    assert_like_run(config["output"], alone(*settings), weights_too=False)


ADAPTERS = {
    "dora": ("llama", "adapter={dora: true}"),
    "new tokens": ("qwen2", "adapter={}", "data.chat_template=chatml"),
    "whole modules": ("llama", "adapter={targets: [q_proj], modules_to_save: [o_proj, lm_head]}"),
    "tied modules": ("qwen2", "adapter={modules_to_save: [embed_tokens, lm_head]}"),
    "output layer": ("llama", "adapter={targets: [v_proj, lm_head]}"),
    "experts": ("mixtral", "adapter={targets: [q_proj, gate_up_proj]}"),
    "4-bit gpt2": ("gpt2", "adapter={}", "model.quantize=nf4", "train.recompute=true"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    list(product(ADAPTERS, ["ddp", "zero2", *SHARDED])),
)
def test_adapters_that_read_weights_outside_their_layers(config, model, ranks, alone, case, layout):
    kind, *adapter = ADAPTERS[case]
    settings = f"model.name={model(kind)}", "train.steps=3", *adapter
    ranks(2).train(config, *settings, LAYOUTS[layout], f"checks.rehearsal={layout in SHARDED}")
    assert_like_run(config["output"], alone(*settings))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "zero2"])
def test_int8_where_weights_are_whole(config, ranks, alone, layout):
    settings = "adapter={}", "model.quantize=int8", "model.int8_threshold=0", "train.steps=3"
    ranks(2).train(config, *settings, LAYOUTS[layout])
    assert_like_run(config["output"], alone(*settings), 1e-2, weights_too=False)


@pytest.fixture(scope="module")
def four_ranks(ranks):
    yield ranks(4)
    ranks(4).close()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "optimizer"), list(product(METHODS, ["adamw", "adafactor"])))
def test_hybrid_sharding(config, four_ranks, alone, method, optimizer):
    settings, heard = (*METHODS[method], f"optimizer.name={optimizer}"), Heard()
    four_ranks.train(config, *settings, "parallel.shard_across=2", stop_at=4)
    four_ranks.train(config, *settings, "parallel.shard_across=2", heard=heard)
    assert "4 under FSDP2, in groups of 2" in heard.notes
    assert_like_run(config["output"], alone(*settings))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), list(product(["t5", "mixtral"], ["ddp", "fsdp"])))
def test_adafactor(config, model, ranks, alone, kind, layout):
    settings = f"model.name={model(kind)}", "optimizer.name=adafactor"
    ranks(3).train(config, *settings, LAYOUTS[layout])
    assert_like_run(config["output"], alone(*settings))


@pytest.mark.parametrize(
    ("layout", "method", "precision"),
    pairwise(LAYOUTS, METHODS, ["bf16", "fp16"]),
)
def test_half_precision(config, ranks, alone, layout, method, precision):
    settings = f"train.precision={precision}", "train.steps=3", "data.eval=null", *METHODS[method]
    ranks(2).train(config, *settings, LAYOUTS[layout])
    assert_like_run(config["output"], alone(*settings), 2e-2, weights_too=False)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_that_overflows_fp16_is_repeated_by_every_rank(config, ranks, alone, layout):
    settings = "train.precision=fp16", "train.steps=2", "train.batch_size=2", "data.max_length=48", "data.eval=null"
    settings += ("data.overlong=truncate",)
    settings += ("checks.warn=rows-lost",)
    heard = Heard()
    ranks(2).train(config, *settings, LAYOUTS[layout], heard=heard)
    assert "repeating the step" in heard.notes
    assert_like_run(config["output"], alone(*settings), 2e-2, weights_too=False)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "method"), [("fsdp", "full"), ("zero3", "lora")])
def test_generation_and_an_earlier_best_step_under_sharding(config, ranks, tmp_path, layout, method):
    unlike = write_rows(tmp_path / "unlike.jsonl", [{"instruction": "Say", "output": "ZQXJ~^" * 9}])
    settings = *METHODS[method], f"data.eval={unlike}", "train.steps=3", "train.eval_every=1", "train.keep_best=true"
    settings += "train.sample_prompts=One latte", "optimizer.lr=0.02"
    heard, expected = Heard(), Heard()
    ranks(2).train(config, *settings, LAYOUTS[layout], heard=heard)
    train(config, *settings, f"output={tmp_path / 'alone'}", heard=expected)
    assert summary(config["output"])["exported_step"] < 3
    answers, expected = ([event for event in events if isinstance(event, Sampled)] for events in (heard, expected))
    assert len(answers) == 2
    assert answers == expected
    assert_like_run(config["output"], tmp_path / "alone")


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["full", "qlora"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_every_visible_gpu(config, tmp_path, layout, method):
    config["train"] |= {"device": "cuda", "precision": "auto", "steps": 3}
    (tmp_path / "run.yml").write_text(yaml.safe_dump(config))
    result = command("train", tmp_path / "run.yml", *METHODS[method], LAYOUTS[layout])
    assert result.returncode == 0, result.stderr
    expected = train(config, *METHODS[method], "parallel.engine=single", f"output={tmp_path / 'alone'}").output
    assert_like_run(config["output"], expected, 3e-2, weights_too=False)
