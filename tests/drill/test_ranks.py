"""Real launches, each held to the same run in one process."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch

from surefit.checkpoint.store import CheckpointStore

import tiny
from running import LAYOUTS, assert_like_run, metrics, summary, train, weights, write_rows

pytestmark = pytest.mark.slow

TWO = "parallel.processes=2"


@pytest.fixture
def config(config, tmp_path):
    """Seven rows with answers of 5 or 100 tokens, under SGD, which shows a wrong scale, with every step clipped."""
    rows = [{"input_ids": [1, *[10 + n] * (100 if n % 3 else 4), 2]} for n in range(7)]
    data = {"train": write_rows(tmp_path / "mixed.jsonl", rows), "eval": write_rows(tmp_path / "eval.jsonl", rows[:3])}
    optimizer = {"name": "sgd", "lr": 1.0, "clip": 0.01, "schedule": "linear"}
    return config | {"data": data, "optimizer": optimizer, "train": config["train"] | {"micro_batch_tokens": 110}}


@pytest.fixture
def as_one_process(config, start, tmp_path):
    def launch(layout, *settings, **options):
        run = start(*settings, *layout, **options)
        assert run.status() == 0, run.stderr
        assert_like_run(config["output"], train(config, *settings, f"output={tmp_path / 'alone'}").output)
        return run

    return launch


@pytest.mark.drill("C3", "N3", "N5", "P2", "P8")
def test_ddp_for_twenty_steps(config, as_one_process):
    as_one_process([TWO], "train.steps=20")
    assert metrics(config["output"], "lr") == pytest.approx([1 - n / 20 for n in range(20)])
    assert min(metrics(config["output"], "grad_norm")) > 0.01


@pytest.mark.drill("D10", "P10")
def test_a_stream_on_two_ranks_with_lora_recomputed(config, as_one_process, tmp_path):
    rows = write_rows(tmp_path / "numbered.jsonl", [{"input_ids": [1, *[5 + n] * (n + 1), 2]} for n in range(64)])
    settings = f"data={{train: {rows}, stream: true}}", "train.steps=8", "train.batch_size=8"
    as_one_process([TWO], *settings, "adapter={}", "train.recompute=true")
    assert sum(metrics(config["output"], "tokens")) == sum(n + 3 for n in range(64))


@pytest.mark.drill("N5", "P2", "K9")
def test_fsdp_on_three_ranks_with_recomputation(config, as_one_process):
    as_one_process([LAYOUTS["fsdp"], "parallel.processes=3"], "train.recompute=true")
    _, report = tiny.load(Path(config["output"], "model"), output_loading_info=True)
    assert not any(report.values())


@pytest.mark.drill("C5", "N5", "M4")
@pytest.mark.parametrize(("stage", "tokens"), [(1, 110), (2, 110), (3, 400), (3, 1)])
def test_mistral_under_a_deepspeed_file_with_no_clipping(config, model, as_one_process, tmp_path, stage, tokens):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    settings = f"model.name={model('mistral')}", "train.recompute=true", f"train.micro_batch_tokens={tokens}"
    run = as_one_process([TWO, f"parallel.deepspeed_config={tmp_path / 'ds.json'}"], *settings)
    assert f"2 under DeepSpeed ZeRO-{stage}" in run.stderr
    assert min(metrics(config["output"], "grad_norm")) > 0.01  # so every step was clipped


@pytest.mark.drill("P1", "P4")
def test_a_soft_prompt_under_zero3_with_a_rank_that_finishes_its_answer_early(config, model, as_one_process):
    settings = "adapter.type=prompt", "train.steps=4", "train.save_every=2", "train.sample_prompts=One latte"
    run = as_one_process([LAYOUTS["zero3"], TWO], *settings, faults=[(1, "loading", 0, "answering_briefly")])
    assert CheckpointStore(Path(config["output"], "checkpoints")).steps() == [2, 4]
    assert len(run.stderr.partition("after training: One latte\n")[2].partition("\ndone: ")[0]) > 40
    loaded = peft.PeftModel.from_pretrained(tiny.load(model()), Path(config["output"], "model"))
    assert torch.equal(loaded.get_prompt(1)[0], weights(config["output"])["prompt_embeddings"])


@pytest.mark.drill("P5", "K1")
@pytest.mark.parametrize(("layout", "adapter"), [("zero2", "null"), ("zero3", "{targets: [v_proj, gate_up_proj]}")])
def test_ranks_whose_tokens_go_to_different_experts(config, model, as_one_process, tmp_path, layout, adapter):
    rows = write_rows(tmp_path / "pairs.jsonl", [{"input_ids": [10 + 7 * n, 20 + n]} for n in range(6)])
    sparse = model("mixtral", num_local_experts=8, num_experts_per_tok=1)
    settings = f"model.name={sparse}", f"data={{train: {rows}}}", "train.batch_size=2", f"adapter={adapter}"
    as_one_process([LAYOUTS[layout], TWO], *settings)
    assert all(tensor.numel() for tensor in weights(config["output"]).values())


@pytest.mark.drill("K3", "K6")
def test_a_schedule_that_moves_through_engines_and_sizes(config, start, tmp_path):
    config["optimizer"], config["train"]["steps"] = {"lr": 3e-3, "warmup_steps": 5}, 20
    stops = [("zero2", 2, 4), ("ddp", 1, 8), ("fsdp", 4, 12)]
    for layout, size, step in stops:
        faults = [(0, "forward", done - 1, "terminated") for _, _, done in stops]
        assert start(LAYOUTS[layout], f"parallel.processes={size}", faults=faults).status() == 143
        assert summary(config["output"])["step"] == step
    train(config)
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'unbroken'}").output)


@pytest.mark.drill("P7")
def test_early_stopping_on_rows_that_point_both_ways(config, as_one_process, tmp_path):
    """One rank's held-out row gets better with every step, and the other's gets worse."""
    rows = [{"input_ids": [1, *[10] * 20, 2]}, {"input_ids": [1, *[10, 11] * 10, 2]}]
    config["data"] = {
        "train": write_rows(tmp_path / "one.jsonl", rows[:1]),
        "eval": write_rows(tmp_path / "two.jsonl", rows),
    }
    as_one_process([TWO], "optimizer.clip=0.3", "train.steps=60", "train.eval_every=1", "train.patience=2")
    assert summary(config["output"])["step"] < 60


@pytest.mark.parametrize(
    ("how", "code", "evidence"),
    [
        pytest.param("stopping_alone", "ranks-disagree", "rank 0: the next step", marks=pytest.mark.drill("P7")),
        pytest.param("drifting", "replicas-drift", "the norm of model.norm.weight", marks=pytest.mark.drill("P8")),
    ],
)
def test_ranks_that_part_ways(endless, start, how, code, evidence):
    assert start(TWO, faults=[(1, "forward", 6, how)]).status() == 3
    found = summary(endless["output"])["diagnosis"]
    assert found["code"] == code
    assert evidence in found["saw"]
    assert CheckpointStore(Path(endless["output"], "checkpoints")).steps() == [5]


@pytest.mark.drill("P9")
def test_a_parent_whose_tokenizer_has_started_threads(config, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    program = (
        "import json, sys, surefit, tokenizers\nconfig = json.loads(sys.argv[1])\n"
        "tokenizers.Tokenizer.from_file(config['model']['name'] + '/tokenizer.json').encode_batch(['a latte'] * 999)\n"
        "print(surefit.train(config).status)"
    )
    config |= {"data": {"train": str(tiny.ORDERS), "stream": True}, "parallel": {"processes": 2}}
    done = subprocess.run([sys.executable, "-c", program, json.dumps(config)], capture_output=True, timeout=180)
    assert done.stdout == b"done\n", done.stderr
    assert_like_run(config["output"], train(config, "parallel=null", f"output={tmp_path / 'alone'}").output)


@pytest.mark.drill("P9")
def test_a_batch_that_never_comes(config, start):
    run = start("data.stream=true", "watchdog.stall_seconds=4", faults=[(0, "tokenizing", 2, "stuck")])
    assert run.status() == 3
    assert summary(config["output"])["diagnosis"]["code"] == "stalled"
    assert "rank 0 has made no progress for 4 s, in tokenizing after step 2" in run.stderr
