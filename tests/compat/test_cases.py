"""Five real jobs that their owners could not get to run: from their files as given, and from our examples."""

import shutil
import sys
from pathlib import Path

import peft
import pyarrow
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import load_file, save_file

from surefit.checkpoint.store import CheckpointStore
from surefit.commands.load_config import read_config
from surefit.training.run_folder import RunFolder

import tiny
from aligning import write_chatllamas_data
from pooled import free_port
from running import SHARED, Heard, assert_like_run, command, metrics, needs_shared, refusal, train, weights, write_rows

CASES, EXAMPLES = SHARED.parent / "cases", tiny.ROOT / "examples"
ALONE = "parallel={engine: single}"


@pytest.mark.slow
@needs_shared
def test_prompt_tuning_under_zero3(model, ranks, tmp_path):
    base, rows = (
        model("mistral", hidden_size=512, sliding_window=4096),
        write_rows(tmp_path / "rows.jsonl", tiny.orders()[:16]),
    )
    # The prompt is over the file's persistence threshold of 100,000 elements, so it is sharded.
    file = f"parallel={{deepspeed_config: {CASES / 'prompt-tuning-zero3' / 'ds_config.json'}}}"
    settings = f"model.name={base}", f"data.train={rows}", "adapter.virtual_tokens=200", f"output={tmp_path / 'run'}"
    heard = Heard()
    ranks(2).train(EXAMPLES / "prompt-tuning-zero3.yml", file, *settings, heard=heard)
    assert "2 under DeepSpeed ZeRO-3, weights and optimizer on the host" in heard.notes
    run = RunFolder(tmp_path / "run")
    assert run.config().parallel.zero_options["stage3_param_persistence_threshold"] == 100_000
    assert CheckpointStore(run.checkpoints).steps() == [2, 4, 6]
    assert metrics(run.path, "lr")[-1] == pytest.approx(0.000565685424949238)
    loaded = peft.PeftModel.from_pretrained(tiny.load(base), run.model)
    prompts = [next(iter(CheckpointStore(run.checkpoints).at(step).weights().values())).whole() for step in (4, 6)]
    assert torch.equal(loaded.get_prompt(1)[0], prompts[1])
    assert not torch.equal(*prompts)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("kind", ["opt", "gpt_neox"])
def test_lora_on_8_bit_weights(model, tmp_path, kind):
    base = model(kind, max_position_embeddings=1024)
    rows = tmp_path / "reviews.jsonl"
    rows.write_text("".join((SHARED / "imdb" / "test.jsonl").read_text().splitlines(keepends=True)[:30]))
    settings = f"model.name={base}", f"data.train={rows}", "train.steps=2", "train.precision=fp32"
    run = train(EXAMPLES / "lora-8bit.yml", *settings, "data.shuffle=false", f"output={tmp_path / 'run'}")
    assert metrics(run.output, "tokens") == [8 * 1024] * 2
    assert all(tensor.any() for name, tensor in weights(run.output).items() if "lora_B" in name)


@pytest.fixture
def in_case(tmp_path, monkeypatch):
    def enter(name):
        monkeypatch.chdir(shutil.copytree(CASES / name, tmp_path / name))

    return enter


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("packing", ["false", "true"])
def test_mistral_from_axolotl_and_accelerate_files(model, ranks, in_case, packing):
    in_case("mistral-packing")
    parquet.write_table(pyarrow.Table.from_pylist(tiny.orders()[:60]), "dataset.parquet")
    job = "axolotl.yml", "parallel.accelerate_config=accelerate.yaml", f"model.name={model('mistral')}", "train.steps=3"
    job += f"sample_packing={packing}", "data.max_length=128", "model.config.sliding_window=8"
    heard = Heard()
    ranks(2).train(*job, "parallel.processes=2", heard=heard)
    found = RunFolder("out").config()
    assert "2 under DeepSpeed ZeRO-3" in heard.notes and "packed micro-batches" in heard.notes
    assert (found.train.precision, found.optimizer.name) == ("bf16", "adamw_8bit")
    batch = "batch_tokens=1024" if packing == "true" else "batch_size=8"
    assert (
        f"batch_{'tokens' if packing == 'true' else 'size'}={found.train.batch_tokens or found.train.batch_size}"
        == batch
    )
    train(*job, "parallel.engine=single", "parallel.processes=1", f"train.{batch}", "output=alone")
    assert_like_run("out", "alone", tolerance=2e-2)


@needs_shared
def test_the_mistral_example_is_that_job(in_case):
    in_case("mistral-packing")
    theirs = read_config("axolotl.yml", ["parallel.accelerate_config=accelerate.yaml"], Heard(), to_run=False)
    ours = read_config(EXAMPLES / "mistral-packing.yml", [], Heard(), to_run=False)
    assert (ours.optimizer, ours.train.with_values(seed=42).model_dump()) == (
        theirs.optimizer,
        theirs.train.model_dump(),
    )


@pytest.fixture
def translating(model, tmp_path):
    rows = [{"translation": {"en": row["instruction"], "de": row["output"]}} for row in tiny.orders()[:24]]
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"
    return EXAMPLES / "t5-translation.yml", f"model.name={model('t5')}", data, "train.steps=2", "train.batch_size=8"


def test_t5_is_refused_in_fp16_only_if_it_overflows(translating, tmp_path):
    hot = tiny.save("t5", tmp_path / "hot")
    tensors = load_file(Path(hot, "model.safetensors"))
    for side in ("wi", "wo"):
        tensors[f"encoder.block.1.layer.1.DenseReluDense.{side}.weight"] *= 1000
    save_file(tensors, Path(hot, "model.safetensors"))
    job = *translating, ALONE, "train.precision=fp16", f"output={tmp_path / 'run'}"
    assert "encoder.block.1.layer.1" in refusal("fp16-overflow", train, *job, f"model.name={hot}")
    assert train(*job).step == 2


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_t5_under_zero_agrees_with_adamw_and_is_refused_with_adafactor(translating, ranks, tmp_path, stage):
    job, zero = (*translating, "train.precision=fp32"), f"parallel={{engine: deepspeed, zero_stage: {stage}}}"
    assert "set parallel.engine to fsdp" in refusal("bad-layout", read_config, job[0], [*job[1:], zero], Heard())
    settings = [zero, "optimizer.name=adamw"] if stage == 3 else ["parallel.processes=2"]  # Adafactor, under FSDP2
    ranks(2).train(*job, *settings, f"output={tmp_path / 'two'}")
    assert_like_run(tmp_path / "two", train(*job, *settings, ALONE, f"output={tmp_path / 'one'}").output)


@pytest.mark.slow
@needs_shared
def test_chatllamas_stages_one_by_one(model, ranks, in_case):
    in_case("rlhf")
    write_chatllamas_data()
    job = "config.yaml", f"model.name={model('opt')}", "data.max_length=128", "train.steps=2", "parallel.processes=2"
    short = {"RL": ["trainer_config.update_timesteps=2", "objective.max_new_tokens=6"]}
    for stage in ("ACTOR", "REWARD", "RL"):
        heard = Heard()
        ranks(2).train(*job, *short.get(stage, []), heard=heard, stage=stage)
        assert "2 under DeepSpeed ZeRO-2, optimizer on the host" in heard.notes
        assert heard.notes.count("1/2 of each step") == 2
        assert len(metrics(f"models/{stage.lower()}", "loss")) == 2
    found = RunFolder("models/rl").config()
    assert (found.model.name, found.objective.critic) == ("models/actor/model", "models/reward/model")
    assert (found.optimizer.lr, found.train.batch_size, found.objective.minibatches) == (5e-6, 4, 2)
    embeddings, base = "model.decoder.embed_tokens.weight", load_file(Path(model("opt"), "model.safetensors"))
    moved = {name for name, tensor in weights("models/rl").items() if not torch.equal(tensor, base[name])}
    assert embeddings in base and embeddings not in moved and len(moved) > 10


@needs_shared
@pytest.mark.drill("C1")
@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["deepspeed", "accelerate"])
def test_chatllamas_stages_under_a_launcher(model, in_case, launcher):
    in_case("rlhf")
    write_chatllamas_data()
    starts = {
        "deepspeed": ["--num_gpus=2", f"--master_port={free_port()}", "--module"],
        "accelerate": ["launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}", "-m"],
    }
    job = [f"model.name={model('opt')}", "data.max_length=128", "train.steps=2", "objective.max_new_tokens=6"]
    if launcher == "accelerate":
        job += [f"{section}_config.deepspeed_enable=false" for section in ("actor", "reward")]
    done = command(
        "train",
        "config.yaml",
        "--type",
        "ALL",
        *job,
        launcher=[Path(sys.executable).with_name(launcher), *starts[launcher], "surefit"],
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("ranks: 2 under") == 3
    assert done.stderr.count("still uses all 2 ranks") == 3 * (launcher == "accelerate")
    assert RunFolder("models/rl").config().train.batch_size == 64


@pytest.mark.slow
def test_the_rlhf_example(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chatllamas_data()
    short = "data.max_length=128", "train.steps=2", "train.batch_size=4", "stages.rl.objective.max_new_tokens=6"
    result = train(EXAMPLES / "rlhf.yml", f"model.name={model('opt')}", ALONE, *short)
    assert len(metrics(result.output, "critic_grad_norm")) == 2
