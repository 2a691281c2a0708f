"""Every command makes sure that a model is the one that was trained, and a harmless change raises no alarm."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from surefit.config import ModelConfig
from surefit.data.tokenization.chat_template import shipped
from surefit.models.load import weights_digest

import tiny
from running import Heard, assert_same_run, generate, invoked, refusal, snapshot, summary, train, weights

HELD_OUT = "data.eval_share=0.03"


@pytest.fixture
def base(config, model, tmp_path):
    config["model"]["name"] = str(shutil.copytree(model(), tmp_path / "base"))
    config["checks"] = {"rehearsal": False}
    return tmp_path / "base"


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def nudge(file):
    tensors = load_file(file)
    tensors[max(tensors)].view(-1)[-1] += 0.5
    save_file(tensors, file, {"format": "pt"})


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def uses(run, tmp_path):
    return [
        invoked("generate", run, "--prompt=Hi", "--max-new-tokens=2"),
        invoked("chat", run, "--max-new-tokens=2", typed="Hi\n"),
        invoked("eval", run, "--max-new-tokens=2"),
        invoked("export", run, tmp_path / "copied"),
        invoked("export", run, tmp_path / "merged", "--merge"),
        invoked("export", run, tmp_path / "a.gguf"),
    ]


def assert_refused(results, said):
    assert [(each.returncode, said in each.stderr) for each in results] == [(2, True)] * len(results), results


def as_first_release(run, base):
    """Leave only what the first release recorded."""
    (run / "model" / "surefit.json").unlink()
    (run / "summary.json").write_text(
        json.dumps({k: v for k, v in summary(run).items() if k not in ("origin", "model")})
    )
    for file in run.glob("checkpoints/*/checkpoint.json"):
        values = json.loads(file.read_text())
        del values["run"]["origin"]
        values["run"]["frozen_weights"] = weights_digest(ModelConfig(name=str(base)))
        file.write_text(json.dumps(values))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda base: nudge(base / "model.safetensors"), "its weights are not those"),
        (lambda base: edit(base / "config.json", hidden_act="gelu"), "hidden_act was silu and is now gelu"),
        (lambda base: edit(base / "config.json", rope_parameters=None, rope_theta=50.0), "rope_theta was 10000"),
    ],
    ids=["weights", "hidden_act", "rope_theta"],
)
@pytest.mark.drill("O3")
def test_no_command_uses_an_adapter_on_a_changed_base(config, base, tmp_path, change, said):
    run = train(config, "adapter={}", HELD_OUT).output
    assert invoked("export", run, tmp_path / "alone").returncode == 0
    change(base)
    before = snapshot(run)
    assert_refused([*uses(run, tmp_path), invoked("generate", tmp_path / "alone", "--prompt=Hi")], said)
    assert said in refusal("run-changed", train, config, "adapter={}", HELD_OUT, "train.steps=5")
    assert said in refusal("run-changed", train, config, f"adapter.init_from={run}/model", f"output={tmp_path}/on")
    assert snapshot(run) == before
    assert not any((tmp_path / name).exists() for name in ("copied", "merged", "a.gguf"))


def test_a_model_trained_in_full_needs_its_base_only_to_resume_and_to_be_compared(config, base):
    run = train(config, HELD_OUT).output
    edit(base / "config.json", rms_norm_eps=0.1)
    assert "rms_norm_eps" in refusal("run-changed", train, config, HELD_OUT, "train.steps=5")
    assert_refused([invoked("eval", run)], "rms_norm_eps")
    shutil.rmtree(base)
    assert invoked("generate", run, "--prompt=Hi", "--max-new-tokens=2").returncode == 0


def test_a_reward_model_whose_base_has_changed_is_refused(config, base, model, on_prompts, judged, tmp_path):
    scoring = config | {"data": judged["pairs"], "objective": {"type": "reward"}, "output": str(tmp_path / "judge")}
    train(scoring, "adapter={}")
    nudge(base / "model.safetensors")
    assert "not those" in refusal("run-changed", train, on_prompts, f"objective.rewards={{model: {tmp_path}/judge}}")


@pytest.mark.slow
def test_a_base_that_is_saved_again_or_moved_is_the_same_base(config, base, tmp_path):
    settings = "adapter={}", HELD_OUT, "optimizer.schedule=constant"
    unbroken = train(config, *settings, "train.steps=5", f"output={tmp_path / 'unbroken'}").output
    run = train(config, *settings).output
    answer, network = generate(run, "Hi"), tiny.load(base)
    network.save_pretrained(tmp_path / "moved", max_shard_size="20KB")
    tiny.tokenizer().save_pretrained(tmp_path / "moved")
    values = json.loads((base / "config.json").read_text())
    older = {key: value for key, value in values.items() if key not in ("rope_parameters", "mlp_bias", "dtype")}
    older |= {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.40.0"}
    (tmp_path / "moved" / "config.json").write_text(json.dumps(older | {"use_cache": False, "note": "mine"}))
    shutil.rmtree(base)
    assert "base_model_name_or_path" in refusal("model-not-found", generate, run, "Hi")
    moved = f"model.name={tmp_path / 'moved'}"
    train(config, *settings, moved)
    assert generate(run, "Hi") == answer
    assert [each.returncode for each in uses(run, tmp_path)] == [0] * 6
    train(config, *settings, moved, "train.steps=5")
    torch.testing.assert_close(weights(run), weights(unbroken), rtol=0, atol=0)


def test_dropout_in_the_bases_config_matters_only_to_training(config, base):
    answer = generate(train(config, "adapter={}").output, "Hi")
    edit(base / "config.json", attention_dropout=0.5)
    assert generate(config["output"], "Hi") == answer
    assert "attention_dropout" in refusal("run-changed", train, config, "adapter={}", "train.steps=5")


@pytest.mark.slow
def test_a_hub_model_stays_at_its_commit_when_its_branch_moves(config, model, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--cafe--tiny"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(folder, commit):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)

    publish(model(), "a" * 40)
    config |= {"model": {"name": "cafe/tiny"}, "adapter": {}, "optimizer": {"lr": 0.01, "schedule": "constant"}}
    unbroken = train(config, "train.steps=5", f"output={tmp_path / 'unbroken'}").output
    run = train(config).output
    answer = generate(run, "Hi")
    publish(model(initializer_range=0.2), "b" * 40)
    assert json.loads((run / "model" / "adapter_config.json").read_text())["revision"] == "a" * 40
    assert generate(run, "Hi") == answer
    assert_same_run(train(config, "train.steps=5").output, unbroken)
    assert "model.revision" in refusal("run-changed", train, config, "train.steps=6", f"model.revision={'b' * 40}")
    continued = train(config, f"adapter.init_from={run}/model", f"output={tmp_path / 'continued'}").output
    assert summary(continued)["origin"]["base"]["commit"] == "a" * 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "spoil"),
    [
        ("null", lambda folder: cut(folder / "model.safetensors")),
        ("null", lambda folder: edit(folder / "config.json", hidden_act="relu")),
        ("null", shutil.rmtree),
        ("{}", lambda folder: nudge(folder / "adapter_model.safetensors")),
        ("{}", lambda folder: edit(folder / "adapter_config.json", lora_alpha=1)),
        ("{}", lambda folder: cut(folder / "chat_template.jinja")),
        ("{}", lambda folder: (folder / "tokenizer.json").unlink()),
    ],
)
@pytest.mark.drill("O3")
def test_a_damaged_model_is_refused_and_then_rebuilt_from_its_checkpoint(config, base, tmp_path, adapter, spoil):
    settings = f"adapter={adapter}", HELD_OUT
    run, heard = train(config, *settings).output, Heard()
    was = deepcopy(weights(run)), summary(run), (run / "metrics.jsonl").read_text(), generate(run, "Hi")
    spoil(run / "model")
    assert_refused(uses(run, tmp_path), "surefit train")
    train(config, *settings, heard=heard)
    assert (heard.steps, "already done" in heard.notes) == ([], False)
    torch.testing.assert_close(weights(run), was[0], rtol=0, atol=0)
    assert (summary(run), (run / "metrics.jsonl").read_text(), generate(run, "Hi")) == was[1:]


@pytest.mark.parametrize("layout", ["fsdp", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_ranks_rebuild_a_model(on_pairs, ranks, layout):
    settings = f"parallel.engine={layout}", "train.steps=2"
    ranks(2).train(on_pairs, *settings)
    was = deepcopy(weights(on_pairs["output"]))
    cut(Path(on_pairs["output"], "model", "model.safetensors"))
    ranks(2).train(on_pairs, *settings)
    torch.testing.assert_close(weights(on_pairs["output"]), was, rtol=0, atol=0)


def test_a_damaged_model_with_no_checkpoint_is_not_called_done(config, base):
    run = train(config).output
    shutil.rmtree(run / "checkpoints")
    cut(run / "model" / "model.safetensors")
    refusal("bad-checkpoint", train, config)


def test_a_users_files_and_sampling_settings_are_no_damage(config, base, tmp_path):
    run, heard = train(config).output, Heard()
    for name in ("README.md", "notes.json", "model-old.safetensors"):
        (run / "model" / name).write_text("mine")
    edit(run / "model" / "generation_config.json", temperature=0.5, do_sample=True)
    edit(run / "model" / "config.json", use_cache=False)
    train(config, heard=heard)
    assert "already done" in heard.notes
    assert invoked("export", run, tmp_path / "a.gguf").returncode == 0


def test_an_exported_folder_is_checked_wherever_it_lies(config, base, tmp_path):
    invoked("export", train(config, "adapter={}").output, tmp_path / "out", "--merge")
    nudge(tmp_path / "out" / "model.safetensors")
    assert "weights have changed" in refusal("bad-weights", generate, tmp_path / "out", "Hi")
    refusal("bad-weights", train, config, f"model.name={tmp_path / 'out'}", f"output={tmp_path / 'on'}")
    (tmp_path / "out" / "surefit.json").unlink()
    assert invoked("generate", tmp_path / "out", "--prompt=Hi", "--max-new-tokens=2").returncode == 0


@pytest.mark.slow
def test_a_run_of_the_first_release_is_checked_as_far_as_its_records_allow(config, base, tmp_path):
    run = train(config, "adapter={}", HELD_OUT).output
    as_first_release(run, base)
    assert [each.returncode for each in uses(run, tmp_path)] == [0] * 6
    kept = shutil.copy(base / "model.safetensors", tmp_path / "kept")
    tiny.save("llama", base, initializer_range=0.2)
    assert "not those" in refusal("run-changed", generate, run, "Hi")
    shutil.copy(kept, base / "model.safetensors")
    cut(run / "model" / "adapter_model.safetensors")
    refusal("bad-weights", generate, run, "Hi")
    train(config, "adapter={}", HELD_OUT)
    assert invoked("generate", run, "--prompt=Hi", "--max-new-tokens=2").returncode == 0


@pytest.mark.parametrize("kept", ["pickled", "in part"])
def test_a_gguf_file_is_written_only_with_every_tensor(base, tmp_path, kept):
    tensors = load_file(base / "model.safetensors")
    if kept == "pickled":
        (base / "model.safetensors").rename(base / "pytorch_model.bin")
    else:
        save_file({name: tensor for name, tensor in tensors.items() if ".1." not in name}, base / "model.safetensors")
    assert_refused([invoked("export", base, tmp_path / "a.gguf")], "bad-weights")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.drill("O3")
def test_an_edit_of_the_runs_config_changes_neither_the_model_nor_its_card(config, base, tmp_path):
    run = train(config, "adapter={}", "optimizer.lr=0.01").output
    assert invoked("export", run, tmp_path / "before", "--merge").returncode == 0
    values = yaml.safe_load((run / "config.yaml").read_text())
    values["model"] |= {"config": {"hidden_act": "gelu"}, "quantize": "nf4"}
    values["optimizer"]["lr"] = 0.5
    (run / "config.yaml").write_text(yaml.safe_dump(values))
    assert invoked("export", run, tmp_path / "after", "--merge").returncode == 0
    for name in ("model.safetensors", "config.json", "README.md"):
        assert (tmp_path / "after" / name).read_bytes() == (tmp_path / "before" / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["template", "vocabulary"])
def test_an_evaluation_refuses_a_base_whose_tokenizer_has_changed(config, base, changed):
    (base / "chat_template.jinja").write_text(shipped("chatml").replace("<|im_end|>", "{{ eos_token }}"))
    run = train(config, "adapter={}", HELD_OUT).output
    assert invoked("eval", run, "--limit=0").returncode == 0
    if changed == "template":
        (base / "chat_template.jinja").write_text("Listen. " + (base / "chat_template.jinja").read_text())
    else:
        model = json.loads((base / "tokenizer.json").read_text())["model"]
        model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
        edit(base / "tokenizer.json", model=model)
    assert_refused([invoked("eval", run, "--limit=0")], f"its {changed} is not")


def test_an_added_file_that_changes_the_tokenizer_is_damage_and_is_kept(config, base):
    run = train(config).output
    (run / "model" / "added_tokens.json").write_text('{"tea": 999}')
    assert "added_tokens.json" in refusal("bad-weights", generate, run, "Hi")
    train(config)
    assert (run / "model" / "added_tokens.json.kept").read_text() == '{"tea": 999}'
    assert invoked("generate", run, "--prompt=Hi", "--max-new-tokens=2").returncode == 0


@pytest.mark.slow
def test_the_config_of_a_copied_run_means_the_copy(config, base, tmp_path):
    config["data"] = {"train": datasets.Dataset.from_list(tiny.orders()), "eval_share": 4}
    run = train(config).output
    copy, before = shutil.copytree(run, tmp_path / "copy"), snapshot(run)
    assert (train(copy / "config.yaml", "train.steps=4").output, snapshot(run)) == (copy, before)
    moved = copy.rename(tmp_path / "moved")
    shutil.rmtree(run)
    assert invoked("eval", moved, "--limit=0").returncode == 0
    assert train(moved / "config.yaml", "train.steps=5").output == moved
    text = (moved / "config.yaml").read_text()
    (moved / "config.yaml").write_text(text.replace(f"output: {moved}", f"output: {tmp_path / 'new'}"))
    assert train(moved / "config.yaml").output == tmp_path / "new"


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_goes_on_when_its_base_and_the_adapter_that_it_continues_have_moved(config, base, tmp_path, is_old):
    start = train(config, "adapter={}", f"output={tmp_path / 'start'}").model
    run = train(config, f"adapter.init_from={start}").output
    if is_old:
        as_first_release(run, base)
    else:
        start = start.rename(tmp_path / "adapter")
    moved = f"model.name={base.rename(tmp_path / 'moved')}"
    assert train(config, f"adapter.init_from={start}", moved, "train.steps=5").step == 5


def test_an_evaluation_says_where_to_name_a_base_that_has_moved(config, base, tmp_path):
    run = train(config, HELD_OUT).output
    moved = base.rename(tmp_path / "moved")
    assert_refused([invoked("eval", run, "--limit=0")], "in model.name of")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(base), str(moved)))
    assert invoked("eval", run, "--limit=0").returncode == 0
