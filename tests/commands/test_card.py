"""The code in a card loads the model that was trained, and the card tells of all its training."""

import json
import re
import shutil

import pytest
import torch

from surefit.commands.generate import hardware_for
from surefit.models.saved_model import load_saved_model
from surefit.training.trained_model import TrainedModel

from running import Heard, generate, invoked, train, write_rows


def card_of(run, folder, *flags):
    result = invoked("export", run, folder, *flags)
    assert result.returncode == 0, result.stderr
    return (folder / "README.md").read_text()


def run_code(card, folder):
    code = re.search(r"```python\n(.*?)```", card, re.S)[1]
    assert "surefit" not in code
    exec(code.replace('"."', repr(str(folder))).replace("=256", "=24"), names := {})
    return names


def logits_of(name, ids):
    finished = TrainedModel.find(str(name), False)
    hardware = hardware_for(finished)
    return (
        load_saved_model(finished.name, finished.weights, hardware, hardware.dtype, Heard())
        .network(input_ids=ids)
        .logits
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", ["model.quantize=nf4", "model.config={rope_theta: 50.0, hidden_act: gelu}"]),
        ("llama", ["model={quantize: int8, int8_threshold: 1.5}"]),
        ("qwen2", ["data.chat_template=chatml", "adapter.targets=[q_proj, embed_tokens]"]),
        ("gemma2", ["data.chat_template=chatml"]),
        ("gemma3", ["model.config.rms_norm_eps=0.1"]),
        ("gpt2", ["adapter.type=prompt"]),
    ],
    ids=str,
)
def test_an_adapter_answers_by_its_cards_code_as_it_does_here(config, model, tmp_path, kind, overrides):
    base = shutil.copytree(model(kind), tmp_path / "base")
    settings = {"eos_token_id": list(range(2, 30)), "do_sample": True, "repetition_penalty": 1.5}
    (base / "generation_config.json").write_text(json.dumps(settings))
    run = train(config | {"adapter": {}}, *overrides, f"model.name={base}").output
    names = run_code(card_of(run, tmp_path / "out"), tmp_path / "out")
    ids, tokenizer = names["inputs"]["input_ids"], names["tokenizer"]
    for place in (run, tmp_path / "out"):
        torch.testing.assert_close(names["model"](input_ids=ids).logits, logits_of(place, ids))
    new = names["output"][0, ids.shape[1] :].tolist()
    new = new[:-1] if new[-1] in names["model"].generation_config.eos_token_id else new
    framing = tokenizer.bos_token_id, tokenizer.pad_token_id
    assert tokenizer.decode([token for token in new if token not in framing]).strip() == generate(run, "Hello")


def test_a_reward_models_adapter_scores_by_its_cards_code_as_it_does_here(on_pairs, tmp_path):
    run = train(on_pairs, "objective.type=reward", "adapter={}", "model.quantize=nf4").output
    model, ids = run_code(card_of(run, tmp_path / "out"), tmp_path / "out")["model"], torch.tensor([[1, 50, 60, 0]])
    torch.testing.assert_close(model(input_ids=ids).logits, logits_of(run, ids))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_the_card_of_a_continued_adapter_has_each_training_and_system_prompt(config, on_pairs, tmp_path, flags):
    rows = write_rows(tmp_path / "first-rows.jsonl", [{"prompt": "a", "completion": "b"}])
    data = f"data={{train: {rows}, chat_template: chatml, system: You are a barista.}}"
    first = train(config, "adapter={}", data, "train.steps=2", f"output={tmp_path / 'first'}")
    later = f"adapter.init_from={first.model}", "data.chat_template=chatml", "data.system=Be ```brief```."
    run = train(on_pairs, *later).output
    shutil.rmtree(first.output)
    card = card_of(run, tmp_path / "out", *flags)
    assert "sft (a lora adapter) on `first-rows.jsonl` for 2 steps, with the system prompt `You are a barista.`" in card
    assert "````text\nBe ```brief```.\n````" in card
    assert str(tmp_path) not in card + (tmp_path / "out" / "surefit.json").read_text()
