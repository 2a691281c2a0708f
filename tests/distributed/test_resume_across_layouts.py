"""A checkpoint is free of the layout that wrote it."""

import json
from pathlib import Path

import peft
import pytest
import torch

from surefit.checkpoint.store import CheckpointStore

import tiny
from running import (
    LAYOUTS,
    Heard,
    assert_like_run,
    assert_same_run,
    metrics,
    refusal,
    summary,
    train,
    weights,
)

CHAIN = [("zero3", 2), ("ddp", 1), ("fsdp", 3), ("ddp", 2), ("zero3", 3), ("zero2", 2)]


def move_through(ranks, config, settings, chain):
    """Two steps in each layout, and the rest in the last."""
    for number, (layout, size) in enumerate(chain, 1):
        stop_at = 2 * number if number < len(chain) else None
        if size > 1:
            ranks(size).train(config, *settings, LAYOUTS[layout], stop_at=stop_at)
        elif stop_at:
            with pytest.raises(KeyboardInterrupt):
                train(config, *settings, heard=Heard(terminate_at=stop_at))
        else:
            train(config, *settings)
        assert stop_at is None or CheckpointStore(Path(config["output"], "checkpoints")).steps()[-1] == stop_at


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("llama", "adapter=null"),
        ("t5", "adapter={rank: 3}"),
        ("llama", "adapter={type: prompt, virtual_tokens: 2}"),
        ("mixtral", "optimizer={name: sgd, lr: 1, momentum: 0.9, clip: 0.1}"),
        ("llama", "data.stream=true"),
    ],
)
def test_a_run_moves_through_every_engine(config, model, ranks, alone, kind, setting):
    settings = f"model.name={model(kind)}", setting, "train.steps=12"
    move_through(ranks, config, settings, CHAIN)
    assert_like_run(config["output"], alone(*settings))


@pytest.mark.slow
def test_adafactors_factors_move(config, model, ranks, alone):
    settings = f"model.name={model('mixtral')}", "optimizer.name=adafactor", "train.steps=8"
    move_through(ranks, config, settings, [("fsdp", 2), ("ddp", 1), ("fsdp", 3), ("ddp", 2)])
    assert_like_run(config["output"], alone(*settings))


@pytest.mark.slow
def test_eight_bit_moments_move(config, model, ranks, alone, tmp_path):
    settings = f"model.name={model(intermediate_size=400)}", "optimizer.name=adamw_8bit", "train.steps=12"
    move_through(ranks, config, settings, [("ddp", 1), ("zero3", 2), ("fsdp", 3), ("ddp", 1), ("zero2", 2)])
    assert metrics(config["output"], "loss") == pytest.approx(metrics(alone(*settings), "loss"), rel=1e-3)
    assert metrics(config["output"], "grad_norm") == pytest.approx(metrics(alone(*settings), "grad_norm"), rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "precision"),
    [(layout, precision) for layout in LAYOUTS for precision in ("fp32", "bf16")],
)
def test_in_the_same_layout_a_resumed_run_is_the_unbroken_one(config, model, ranks, tmp_path, layout, precision):
    settings = f"model.name={model(dropout=0.2)}", "train.steps=3", f"train.precision={precision}", LAYOUTS[layout]
    ranks(2).train(config, *settings, f"output={tmp_path / 'unbroken'}")
    ranks(2).train(config, *settings, stop_at=2)
    ranks(2).train(config, *settings)
    assert_same_run(config["output"], tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero1", "zero3"])
def test_bf16_rounds_neither_the_loaded_weights_nor_small_updates(config, ranks, layout):
    ranks(2).train(config, "train.precision=bf16", "train.steps=1", "optimizer={lr: 1.0e-6}", LAYOUTS[layout])
    start = tiny.load(config["model"]["name"]).state_dict()
    for name, tensor in weights(config["output"]).items():
        assert 5e-7 < (tensor - start[name]).abs().max() < 2e-6, name


@pytest.mark.slow
def test_each_rank_saves_only_its_part_and_damage_to_any_is_found(config, ranks, alone):
    ranks(3).train(config, "train.save_every=2", LAYOUTS["fsdp"], stop_at=4)
    folder = Path(config["output"], "checkpoints/step-4")
    sizes = [stamp["bytes"] for stamp in json.loads((folder / "checkpoint.json").read_text())["files"].values()]
    assert len(sizes) == 3
    assert max(sizes) < 0.4 * sum(sizes)
    (folder / "state-1.safetensors").write_bytes(b"")
    heard = Heard()
    ranks(2).train(config, LAYOUTS["zero1"], heard=heard)
    assert "step-4 is damaged: state-1.safetensors" in heard.warnings[0]
    assert_like_run(config["output"], alone())


@pytest.mark.slow
def test_prompt_tuning_under_zero3_with_offload_saves_after_each_epoch(config, model, ranks):
    config["train"] = {"epochs": 3, "batch_size": 12, "save_every": 2, "precision": "bf16", "device": "cpu"}
    wide = model("mistral", sliding_window=256)  # or the answers would be out of the prompt's reach
    settings = f"model.name={wide}", "adapter={type: prompt, virtual_tokens: 20}", "optimizer.lr=0.05"
    ranks(2).train(config, *settings, LAYOUTS["zero3-offload-all"])
    store = CheckpointStore(Path(config["output"], "checkpoints"))
    assert store.steps() == [2, 4, 6]
    saved = [next(iter(store.at(step).state().part("policy/weights").tensors.values())) for step in (2, 4, 6)]
    assert all(len(prompt.pieces) == 2 for prompt in saved)
    assert not torch.equal(saved[1].whole(), saved[2].whole())
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(Path(config["output"], "model"))
    assert torch.equal(loaded.get_prompt(1)[0], saved[2].whole())


@pytest.mark.slow
def test_mistral_in_full_under_zero3_in_bf16_at_one_example_a_rank(config, model, ranks, alone):
    settings = f"model.name={model('mistral')}", "train.precision=bf16", "train.batch_size=2", "train.recompute=true"
    settings += ("optimizer.name=adamw_8bit",)
    ranks(2).train(config, *settings, LAYOUTS["zero3"])
    assert metrics(config["output"], "loss") == pytest.approx(metrics(alone(*settings), "loss"), rel=1e-2)
    before, after = metrics(config["output"], "eval_loss")
    assert summary(config["output"])["eval_loss"] == after < before - 0.3
    loaded, report = tiny.load(Path(config["output"], "model"), output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), weights(config["output"]), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero3"])
def test_a_loss_that_is_not_finite_on_one_rank_names_it_and_its_rows(config, ranks, tmp_path, layout):
    broken = tiny.load(config["model"]["name"])
    tokenizer = tiny.tokenizer()
    broken.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("~")] = torch.inf
    broken.save_pretrained(tmp_path / "broken")
    tokenizer.save_pretrained(tmp_path / "broken")
    rows = [*tiny.orders()[:5], {"instruction": "~" + " latte" * 50, "output": "a"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = f"model.name={tmp_path / 'broken'}", f"data={{train: {tmp_path / 'rows.jsonl'}, shuffle: false}}"
    settings += "adapter={}", "checks={warn: damaged-weights, rehearsal: false}"
    with pytest.raises(
        Exception, match=r"step 3 is not finite\n.*model.embed_tokens, on .*rows.jsonl line 6, rank 0\n"
    ) as caught:
        ranks(2).train(config, *settings, "train.batch_size=2", "train.save_every=1", LAYOUTS[layout])
    assert caught.value.rank == 0
    assert metrics(config["output"], "loss")[2] is None
    assert CheckpointStore(Path(config["output"], "checkpoints")).steps() == [1, 2]


@pytest.mark.slow
def test_what_ranks_cannot_run_alike_is_refused_before_loading(config, model, ranks):
    settings = f"model.name={model('opt')}", "model.config.layerdrop=0.5", "train.steps=3"
    assert "model.config.layerdrop to 0" in refusal("bad-layout", ranks(2).train, config, *settings, LAYOUTS["zero2"])
    ranks(2).train(config, *settings, LAYOUTS["ddp"])
    assert summary(config["output"])["status"] == "done"
    assert "leave 1 of 2 ranks idle" in refusal("bad-layout", ranks(2).train, config, "parallel.engine=single")
    assert "set it to 1" in refusal("bad-layout", ranks(3).train, config, "parallel.shard_across=2")
