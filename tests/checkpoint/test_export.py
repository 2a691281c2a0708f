"""What comes out loads in plain `transformers` and `peft`, and is the model that was trained."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from surefit.checkpoint import export_skeleton
from surefit.checkpoint.hf_export import confirm_export
from surefit.commands.export import export
from surefit.training import final_export
from surefit.training.trained_model import TrainedModel

import tiny
from running import Heard, generate, merged, metrics, prepared, refusal, summary, train, weights, write_rows

HELD_OUT = "data.eval_share=0.05"


def held_out_loss(network, config, *overrides):
    total = count = 0
    for example in prepared(config, *overrides).corpus.held_out_examples():
        ids, labels = torch.tensor(example.input_ids).long()[None], torch.tensor(example.labels).long()[None]
        loss = network(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).loss
        total, count = total + loss.item() * example.supervised(), count + example.supervised()
    return total / count


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["{rank: 4}", "{type: prompt, virtual_tokens: 8, init_text: A latte}"])
@pytest.mark.parametrize("kind", ["llama", "gemma", "gpt2", "opt", "mixtral", "t5", "bart", "gemma3"])
def test_an_adapter_loads_in_peft(config, model, kind, adapter):
    settings = f"model.name={model(kind)}", f"adapter={adapter}", HELD_OUT
    result = train(config, *settings)
    reloaded = peft.PeftModel.from_pretrained(tiny.load(model(kind)), result.model)
    assert held_out_loss(reloaded, config, *settings) == pytest.approx(result.eval_loss, rel=1e-5)
    assert result.eval_loss < metrics(result.output, "eval_loss")[0]
    assert isinstance(generate(result.output, "A latte"), str)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", ["adapter={dora: true, rslora: true}"]),
        ("llama", ["adapter={}", "data.chat_template=chatml"]),
        ("llama", ["adapter={modules_to_save: [lm_head]}", "data.chat_template=chatml"]),
        ("llama", ["adapter={}", "model.quantize=nf4", "data.chat_template=chatml"]),
        ("llama", ["adapter={dora: true}", "model.quantize=nf4"]),
        ("gemma", ["adapter={}", "data.chat_template=chatml"]),
        ("gemma", ["adapter={modules_to_save: [embed_tokens, lm_head]}", "data.chat_template=chatml"]),
        ("gemma", ["adapter={targets: [q_proj, lm_head]}"]),
        ("gpt2", ["adapter={}", "data.chat_template=chatml"]),
        ("gpt2", ["adapter={}", "model.quantize=int8"]),
        ("gpt_neox", ["adapter={}", "model.quantize=int8"]),
        ("mixtral", ["adapter={}", "model.quantize=nf4"]),
        ("t5", ["adapter={}", "model.added_tokens=[milk, count]", "model.quantize=nf4"]),
        ("t5", ["adapter={}", "model.added_tokens=['\"milk\"']"]),
        ("bart", ["adapter={}", "model.added_tokens=['\"milk\"']"]),
        ("gemma3", ["adapter={}"]),
    ],
    ids=str,
)
def test_a_merged_model_is_the_trained_one(config, model, kind, overrides):
    settings = f"model.name={model(kind)}", HELD_OUT, *overrides
    result = train(config, *settings)
    assert held_out_loss(merged(config), config, *settings) == pytest.approx(result.eval_loss, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}])
def test_a_checkpoint_that_comes_quantized(config, model, tmp_path, quantization):
    stored = tiny.load(model(), quantization_config=transformers.BitsAndBytesConfig(**quantization), device_map="cpu")
    stored.save_pretrained(tmp_path / "small")
    tiny.tokenizer().save_pretrained(tmp_path / "small")
    settings = f"model.name={tmp_path / 'small'}", HELD_OUT
    assert "add an adapter" in refusal("bad-config", train, config, *settings)
    result = train(config, *settings, "adapter={}")
    assert result.eval_loss < metrics(result.output, "eval_loss")[0]
    assert held_out_loss(merged(config), config, HELD_OUT) == pytest.approx(result.eval_loss, rel=1e-4)


def test_only_the_text_side_of_a_multimodal_model_moves(config, model):
    train(config, f"model.name={model('gemma3')}", "optimizer.weight_decay=0.1")
    start = load_file(Path(model("gemma3"), "model.safetensors"))
    moved = {name: not torch.equal(tensor, start[name]) for name, tensor in weights(config["output"]).items()}
    assert moved == {name: "language_model" in name for name in start}


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["null", "{}"])
def test_a_model_learns_to_stop_at_a_new_end_of_turn_token(config, model, tmp_path, adapter):
    talks = [{"prompt": "one", "completion": "a latte"}, {"prompt": "two", "completion": "<b>two large mochas"}]
    rows = write_rows(tmp_path / "talks.jsonl", talks)
    settings = (
        f"data={{train: {rows}, chat_template: chatml}}",
        f"adapter={adapter}",
        "model.special_tokens.pad_token=</s>",
        "model.added_tokens=<b>",
    )
    bold = model(initializer_range=0.3)  # a frozen output layer of small weights cannot single out a token
    result = train(config, *settings, f"model.name={bold}", "train.steps=60", "optimizer.lr=0.02")
    for talk in talks:
        assert generate(result.output, talk["prompt"]) == generate(result.model, talk["prompt"]) == talk["completion"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model)
    loader = transformers.AutoModelForCausalLM if adapter == "null" else peft.AutoPeftModelForCausalLM
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "one"}], add_generation_prompt=True, return_tensors="pt"
    )
    settings = transformers.GenerationConfig.from_pretrained(result.model)
    output = loader.from_pretrained(result.model).generate(**inputs, generation_config=settings, max_new_tokens=9)
    assert tokenizer.decode(output[0]).endswith("assistant\na latte<|im_end|>")


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [["adapter={rank: 3, targets: [q_proj]}"], ["adapter={}", "data.chat_template=chatml"], ["adapter.type=prompt"]],
)
def test_an_adapter_is_continued_where_it_ended(config, first):
    earlier = train(config, HELD_OUT, *first)
    kind = "prompt" if "prompt" in first[0] else "lora"
    later = train(
        config,
        HELD_OUT,
        *first[1:],
        f"adapter={{type: {kind}, init_from: {earlier.model}}}",
        f"output={earlier.output}2",
    )
    assert metrics(later.output, "eval_loss")[0] == pytest.approx(earlier.eval_loss, rel=1e-6)
    assert later.eval_loss < earlier.eval_loss
    assert train(later.output / "config.yaml") == later


def test_an_adapter_that_does_not_fit_is_refused(config, tmp_path):
    folder = shutil.copytree(train(config, "adapter.rank=3").model, tmp_path / "adapter")
    again = f"adapter.init_from={folder}", f"output={tmp_path / 'again'}"
    assert "made with 3" in refusal("bad-adapter", train, config, *again, "adapter.rank=4")
    tensors = load_file(folder / "adapter_model.safetensors")
    tensors.popitem()
    save_file(tensors, folder / "adapter_model.safetensors")
    assert "1 missing" in refusal("bad-adapter", train, config, *again)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["adapter.targets=[q_proj, v_prj]"], "did you mean v_proj?"),
        (["adapter.modules_to_save=[head]"], "matches nothing"),
        (["adapter.type=prompt", "data.chat_template=chatml"], "cannot learn or store"),
        (["adapter={type: prompt, virtual_tokens: 1, init_text: two large lattes}"], "room for 1"),
    ],
)
def test_an_adapter_that_cannot_be_built_as_asked_is_refused(config, overrides, cause):
    assert cause in refusal("bad-adapter", train, config, *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["null", "{}"])
def test_generation_settings_that_transformers_will_not_save_are_kept(config, model, tmp_path, adapter):
    folder = shutil.copytree(model(), tmp_path / "warm")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false, "eos_token_id": [7]}')
    result = train(config, f"model.name={folder}", f"adapter={adapter}")
    kept = merged(config).generation_config
    assert (kept.temperature, kept.eos_token_id, result.status) == (0.6, [2, 7], "done")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma"])
@pytest.mark.parametrize("adapter", ["{}", "{dora: true}", "{modules_to_save: [embed_tokens, norm]}"])
def test_new_tokens_in_half_precision(config, model, kind, adapter):
    settings = f"model.name={model(kind)}", HELD_OUT, f"adapter={adapter}", "data.chat_template=chatml"
    result = train(config, *settings, "train.precision=bf16")
    assert held_out_loss(merged(config), config, *settings) == pytest.approx(result.eval_loss, rel=5e-3)


@pytest.mark.slow
def test_an_encoder_decoder_that_knows_its_data_by_heart_is_exported(config, model, tmp_path):
    rows = write_rows(tmp_path / "one.jsonl", [{"source": "one", "target": "a latte"}])
    settings = f"model.name={model('t5', tie_word_embeddings=False)}", f"data.train={rows}", "train.precision=bf16"
    result = train(config, *settings, "train.steps=60", "optimizer.lr=0.05")
    assert metrics(result.output, "loss")[-1] < 0.01
    assert generate(result.output, "one") == "a latte"


@pytest.mark.pretrained
@pytest.mark.slow
def test_flan_t5_keeps_the_output_layer_that_its_config_calls_tied(config):
    tokens = f"model.added_tokens={[f'<new{n}>' for n in range(40)]}"
    settings = "model.name=google/flan-t5-small", HELD_OUT, "train.steps=1", "optimizer.lr=1e-4"
    settings += ("checks={rehearsal: false, warn: unknown-tokens}",)
    assert "not tied" in refusal("bad-adapter", train, config, *settings, "adapter={}", tokens)
    adapted = train(config, *settings, "adapter={}")
    assert held_out_loss(merged(config), config, *settings) == pytest.approx(adapted.eval_loss, rel=1e-4)
    grown = train(config, *settings, tokens, f"output={adapted.output}2")
    assert metrics(grown.output, "eval_loss")[0] == pytest.approx(metrics(adapted.output, "eval_loss")[0], rel=1e-3)


def zero_a_tensor(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    tensors[max(tensors)].zero_()
    save_file(tensors, folder / "adapter_model.safetensors")


def change_alpha(folder):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 1}))


def change_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [zero_a_tensor, change_alpha, change_template])
def test_a_run_is_not_done_until_its_export_matches(config, monkeypatch, spoil):
    def spoiled(folder, *arguments):
        spoil(folder)
        return confirm_export(folder, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(final_export, "confirm_export", spoiled)
        refusal("export-mismatch", train, config, "adapter={}")
    assert summary(config["output"])["status"] == "stopped"
    assert not Path(config["output"], "model").exists()
    assert train(config, "adapter={}").status == "done"


def test_what_cannot_be_exported(config, tmp_path):
    finished = TrainedModel.find(str(train(config, "adapter.type=prompt").output), False)
    refusal("cannot-merge", export, finished, tmp_path / "new", True, "fp32", Heard())
    refusal("output-in-use", export, finished, tmp_path, False, "fp32", Heard())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "t5", "qwen2", "gemma3"])
def test_a_model_written_in_several_files_is_the_same_model(config, model, monkeypatch, tmp_path, kind):
    train(config, f"model.name={model(kind)}", f"output={tmp_path / 'whole'}")
    monkeypatch.setattr(export_skeleton, "MAX_FILE_BYTES", 1)
    folder = train(config, f"model.name={model(kind)}").model
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) == len(list(folder.glob("*.safetensors"))) > 2
    assert index.keys() == load_file(Path(model(kind), "model.safetensors")).keys()
    torch.testing.assert_close(weights(config["output"]), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("adapter", ["adapter=null", "adapter={}"])
def test_a_broken_deepspeed_does_not_stop_a_run_that_does_not_use_it(config, tmp_path, monkeypatch, adapter):
    (tmp_path / "deepspeed.py").write_text("raise RuntimeError('CUDA_HOME does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deepspeed", raising=False)
    assert train(config, "train.steps=1", adapter).status == "done"
    merged(config)
    generate(config["output"], "Hi.")
    assert "deepspeed" not in sys.modules
