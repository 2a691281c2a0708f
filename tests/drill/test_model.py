import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from running import SHARED, Heard, invoked, metrics, needs_shared, refusal, summary, train, weights, write_rows


@pytest.mark.drill("M1")
@pytest.mark.parametrize(
    ("kind", "targets", "said"),
    [
        ("llama", "[q_proj, v_prj]", ["v_prj", "did you mean v_proj?"]),
        ("gpt2", "[q_proj, v_proj]", ["q_proj", "v_proj", "c_attn, c_fc, c_proj"]),
    ],
)
def test_targets_that_match_nothing(config, model, kind, targets, said):
    text = refusal("bad-adapter", train, config, f"model.name={model(kind)}", f"adapter.targets={targets}")
    assert [words for words in said if words not in text] == []


@pytest.mark.drill("M1", "M2")
def test_lora_under_recomputation_with_frozen_embeddings(config):
    heard = Heard()
    train(config, "adapter={targets: [q_proj, v_proj], modules_to_save: lm_head}", "train.recompute=true", heard=heard)
    assert "LoRA on 2 q_proj, 2 v_proj" in heard.notes
    assert [bool(tensor.any()) for name, tensor in weights(config["output"]).items() if "lora_B" in name] == [True] * 4


@pytest.mark.drill("M2")
def test_a_graph_that_is_cut(config):
    def cut(module, _, output):
        return output.detach() if type(module).__name__ == "LlamaDecoderLayer" else None

    with torch.nn.modules.module.register_module_forward_hook(cut):
        text = refusal("no-gradient", train, config, "adapter={targets: [q_proj], modules_to_save: lm_head}")
    assert "4 of the 5 trainable tensors" in text
    assert "layers.0.self_attn.q_proj.lora_A" in text


@pytest.mark.slow
@pytest.mark.drill("M3")
def test_new_tokens_under_lora(config, model, tmp_path):
    rows = write_rows(tmp_path / "talk.jsonl", [{"prompt": "one", "completion": "a latte"}])
    settings = f"model.name={model(initializer_range=0.3)}", f"data={{train: {rows}, chat_template: chatml}}"
    train(config, *settings, "adapter={}", "train.steps=60", "optimizer.lr=0.02")
    assert invoked("generate", config["output"], "--prompt", "one").stdout == "a latte\n"


@pytest.mark.slow
@pytest.mark.drill("M5")
def test_an_adapter_that_is_continued(config, tmp_path):
    first = train(config, "adapter={}", f"output={tmp_path / 'first'}")
    train(config, f"adapter.init_from={first.model}")
    before, after = weights(first.output), weights(config["output"])
    assert [name for name in before if torch.equal(before[name], after[name])] == []
    still = f"adapter.init_from={first.model}", "optimizer.lr=1e-30", f"output={tmp_path / 'still'}"
    assert "by step 1" in refusal("weights-still", train, config, *still)


@pytest.mark.drill("M6")
@pytest.mark.parametrize("file", ["model.safetensors", "adapter_model.safetensors"])
def test_a_renamed_tensor(config, model, tmp_path, file):
    is_base = file == "model.safetensors"
    source = model() if is_base else train(config, "adapter={}", f"output={tmp_path / 'first'}").model
    folder = shutil.copytree(source, tmp_path / "renamed")
    tensors = load_file(folder / file)
    name = min(name for name in tensors if "up_proj" in name)
    tensors[name.replace("up_proj", "in_proj")] = tensors.pop(name)
    save_file(tensors, folder / file)
    key, code = ("model.name", "bad-weights") if is_base else ("adapter.init_from", "bad-adapter")
    text = refusal(code, train, config, f"{key}={folder}")
    assert [words for words in ("1 missing", "up_proj", "1 unexpected", "in_proj") if words not in text] == []


@pytest.fixture
def in_fp16(config, tmp_path):
    lines = (SHARED / "translation/train.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "pairs.jsonl").write_text("".join(sorted(lines[:40], key=len)[:4]))
    config["data"] = {
        "train": tmp_path / "pairs.jsonl",
        "fields": {"source": "translation.en", "target": "translation.de"},
    }
    return config, "train={precision: fp16, steps: 1, batch_size: 1}", "optimizer.lr=1e-4"


@pytest.mark.slow
@pytest.mark.drill("N1")
@pytest.mark.pretrained
@needs_shared
@pytest.mark.parametrize("adapter", ["adapter={}", "adapter=null"])
def test_flan_t5_overflows_in_fp16(config, in_fp16, adapter):
    text = refusal("fp16-overflow", train, *in_fp16, adapter, "model.name=google/flan-t5-small")
    for said in ("encoder.block.7.layer.1", "pairs.jsonl line", "an activation of ", "bf16 or fp32"):
        assert said in text
    assert summary(config["output"])["status"] == "refused"


@pytest.mark.drill("N1")
@pytest.mark.pretrained
@pytest.mark.slow
@needs_shared
def test_t5_does_not_overflow_in_fp16(in_fp16, tmp_path):
    settings = *in_fp16, "adapter={}", "model.name=google-t5/t5-small", "model.config.dropout_rate=0"
    half, full = train(*settings), train(*settings, "train.precision=fp32", f"output={tmp_path / 'fp32'}")
    for name in ("loss", "grad_norm"):
        assert metrics(half.output, name) == pytest.approx(metrics(full.output, name), rel=0.05)


@pytest.mark.drill("N1")
def test_gradients_that_overflow_fp16_at_every_scale(config):
    def burst(module, _, output):
        if type(module).__name__ == "LlamaMLP" and output.requires_grad and heard.steps:
            output.register_hook(lambda gradient: gradient * torch.inf)

    heard = Heard()
    with torch.nn.modules.module.register_module_forward_hook(burst):
        text = refusal("fp16-overflow", train, config, "train.precision=fp16", heard=heard)
    assert "model.layers.1.mlp" in text
    assert "the gradient at step 2" in text
    assert 5 < heard.notes.count("repeating the step") < 16
    assert metrics(config["output"], "grad_norm")[1:] == [None]


@pytest.mark.slow
@pytest.mark.drill("N2")
def test_small_updates_in_bf16(config, tmp_path):
    settings = "optimizer={lr: 1e-5, schedule: constant}", "train.steps=50", "train.batch_size=1"
    train(config, *settings, "train.precision=bf16")
    train(config, *settings, f"output={tmp_path / 'fp32'}")
    start = tiny.load(config["model"]["name"]).state_dict()["model.norm.weight"]
    found, expected = (weights(run)["model.norm.weight"] - start for run in (config["output"], tmp_path / "fp32"))
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.drill("N4")
@pytest.mark.slow
def test_nan_on_one_rank(config, start):
    run = start("parallel.processes=2", "train.save_every=1", "train.steps=5", faults=[(1, "forward", 2, "poisoned")])
    assert run.status() == 3
    found = summary(config["output"])["diagnosis"]
    assert (found["code"], found["rank"], found["message"]) == ("not-finite", 1, "the loss at step 3 is not finite")
    assert found["at"].startswith(f"model.layers.0.mlp, on {tiny.ORDERS} line ")
    assert metrics(config["output"], "loss")[2:] == [None]
    saved = sorted(Path(config["output"]).glob("checkpoints/*/state.safetensors"))
    assert [file.parent.name for file in saved] == ["step-1", "step-2"]
    assert all(tensor.isfinite().all() for file in saved for tensor in load_file(file).values())
