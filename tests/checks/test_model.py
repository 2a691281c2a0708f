import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from surefit.training import resolve

import tiny
from running import Heard, altered, metrics, refusal, summary, train, write_rows


def test_a_tokenizer_that_is_not_the_models(config, tmp_path):
    tiny.tokenizer(sentencepiece=True).save_pretrained(tmp_path / "other")
    assert "tokens differ" in refusal("wrong-tokenizer", train, config, f"model.tokenizer={tmp_path / 'other'}")
    tiny.tokenizer("$A").save_pretrained(tmp_path / "alike")
    assert train(config, f"model.tokenizer={tmp_path / 'alike'}").status == "done"


def test_a_config_that_leaves_layers_out(config, model, tmp_path):
    file = shutil.copytree(model(), tmp_path / "short") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 1}))
    assert "model.layers.1." in refusal("unused-weights", train, config, f"model.name={file.parent}")
    assert train(config, "model.config.num_hidden_layers=1").status == "done"


def test_a_damaged_embedding_is_found_with_the_row_that_would_meet_it(config, tmp_path):
    poisoned = altered(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(math.nan))
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7]}] * 4 + [{"input_ids": [5, 9, 7, 8]}])
    settings = poisoned, f"data={{train: {rows}, shuffle: false}}", "train.save_every=1", "adapter.rank=2"
    assert f"token 9, on {rows} line 5" in refusal("damaged-weights", train, config, *settings)
    lenient = "checks={warn: damaged-weights, rehearsal: false}"
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7] * 40}] * 4 + [{"input_ids": [5, 9, 7] * 50}])
    assert f"model.embed_tokens, on {rows} line 5\n" in refusal("not-finite", train, config, *settings, lenient)
    assert metrics(config["output"], "loss")[1:] == [None]
    assert (summary(config["output"])["status"], summary(config["output"])["step"]) == ("stopped", 1)
    assert [path.name for path in Path(config["output"], "checkpoints").iterdir()] == ["step-1"]


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["null", "{}"])
def test_an_overflow_of_fp16_is_traced_and_measured(config, tmp_path, adapter):
    large = altered(tmp_path, lambda tensors: tensors["model.layers.1.post_attention_layernorm.weight"].mul_(3000))
    text = refusal("fp16-overflow", train, config, large, f"adapter={adapter}", "train.precision=fp16")
    assert "at   model.layers.1.mlp.down_proj" in text
    assert int(text.partition("an activation of ")[2].partition(";")[0].replace(",", "")) > 65_504
    assert summary(config["output"])["status"] == "refused"
    assert train(config, large, "train.precision=bf16").status == "done"


def test_a_fault_that_does_not_recur_is_said_to(config):
    heard, fired = Heard(), []

    def once(module, _, output):
        if type(module).__name__ == "LlamaMLP" and "plan:" in heard.notes and not fired:
            fired.append(module)
            return output * torch.nan

    with torch.nn.modules.module.register_module_forward_hook(once):
        text = refusal("not-finite", train, config, heard=heard)
    assert "did not recur when each row" in text
    assert "orders.jsonl line" in text


def test_an_encoder_that_loads_as_a_causal_model(config, tmp_path):
    settings = transformers.BertConfig(vocab_size=tiny.VOCABULARY, **tiny.DECODER | {"initializer_range": 0.02})
    transformers.BertLMHeadModel(settings).save_pretrained(tmp_path / "bert")
    tiny.tokenizer().save_pretrained(tmp_path / "bert")
    refusal("sees-the-future", train, config, f"model.name={tmp_path / 'bert'}")
    assert train(config, f"model.name={tmp_path / 'bert'}", "model.config.is_decoder=true").status == "done"


def test_a_gradient_that_is_zero_throughout(config, tmp_path):
    dead = altered(tmp_path, lambda tensors: tensors["lm_head.weight"].zero_())
    assert "zero for every weight" in refusal("no-gradient", train, config, dead, "adapter={}")


def test_a_gpu_that_torch_does_not_see_is_pointed_out(config, monkeypatch, tmp_path):
    monkeypatch.setattr(resolve, "NVIDIA_DRIVER", tmp_path)
    heard = Heard()
    train(config, "train.device=auto", heard=heard)
    assert any("sees no GPU" in text for text in heard.warnings) == (not torch.cuda.is_available())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "like", "more", "adapter"),
    [
        ("mbart", "bart", {}, "null"),
        ("phimoe", "mixtral", {}, "{}"),
        ("ernie4_5_moe", "llama", {"moe_intermediate_size": 16, "moe_num_experts": 4, "moe_k": 2}, "null"),
    ],
)
def test_architectures_with_habits_of_their_own_pass(config, monkeypatch, tmp_path, kind, like, more, adapter):
    """One starts its decoder with the last label, one's router is a linear layer, one has a bias with no gradient."""
    monkeypatch.setitem(tiny.ARCHITECTURES, kind, tiny.ARCHITECTURES[like] | more)
    assert train(config, f"model.name={tiny.save(kind, tmp_path / kind)}", f"adapter={adapter}").status == "done"


def test_a_model_whose_code_fails_is_no_fault_of_ours(config, monkeypatch, tmp_path):
    monkeypatch.setitem(tiny.ARCHITECTURES, "phimoe", tiny.ARCHITECTURES["mixtral"])
    settings = f"model.name={tiny.save('phimoe', tmp_path / 'phimoe')}", "adapter.targets=[router]"
    assert "peft/" in refusal("cannot-run", train, config, *settings)
