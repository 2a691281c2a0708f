"""Exports with their card, and pushes through the real Hub client to a stand-in on this machine."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFWriter
from huggingface_hub import ModelCard
from transformers import AutoTokenizer

from surefit.models.manifest import Manifest
from surefit.training.trained_model import TrainedModel

from running import Heard, command, invoked, metrics, refusal, train, write_rows


@pytest.mark.parametrize("flags", [[], ["--merge"]])
def test_the_cards_code_runs_and_it_holds_no_path_or_row(taught, tmp_path, monkeypatch, capsys, flags):
    assert invoked("export", taught, tmp_path / "out", *flags).returncode == 0
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.library_name == ("transformers" if flags else "peft")
    assert "`train.jsonl` for 70 steps" in card.text and "| `loss` |" in card.text
    assert str(taught.parent.parent) not in card.content and "Greet" not in card.content
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1].replace("Hello", "Größe?"), {})
    assert capsys.readouterr().out.endswith("### Response:\ngroß</s>\n")


def test_the_card_has_only_scores_on_rows_that_were_held_out(taught, tmp_path):
    run = shutil.copytree(taught, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    said = []
    for name, more in {"other": ["--data", taught.parent / "train.jsonl"], "own": []}.items():
        said.append(invoked("eval", run, "--max-new-tokens=2", *more).stderr)
        invoked("export", run, tmp_path / name)
    own, other = ((tmp_path / name / "README.md").read_text() for name in ("own", "other"))
    assert own == other  # Neither the other rows nor the shorter answers take the place of the run's own scores.
    assert "| `exact match` | 0 | 75 |" in own and f"{metrics(run, 'eval_loss')[-1]:.4g} |" in own
    assert ["has memorized" in each for each in said] == [True, False]


def test_a_run_that_has_trained_on_is_not_taken_for_its_earlier_model(config, tmp_path):
    run = train(config).output
    with pytest.raises(KeyboardInterrupt):
        train(config, "train.steps=9", heard=Heard(terminate_at=5))
    for name, steps in ((run, 5), (run / "model", 3)):
        assert invoked("export", name, tmp_path / str(steps)).returncode == 0
        assert Manifest.read(tmp_path / str(steps)).trainings[-1]["steps"] == steps
    assert "has trained further since" in refusal("model-not-found", TrainedModel.find, str(run), False)


def test_a_merged_model_stops_where_its_template_does(config, tmp_path):
    rows = write_rows(tmp_path / "`<img src=x>`.jsonl", [{"prompt": "a", "completion": "b"}])
    config["data"] = {"train": rows, "chat_template": "chatml"}
    out = tmp_path / "out"
    assert invoked("export", train(config, "adapter={}").output, out, "--merge").returncode == 0
    stops = AutoTokenizer.from_pretrained(out).convert_tokens_to_ids(["<|im_end|>", "</s>"])
    named = [json.loads((out / name).read_text())["eos_token_id"] for name in ("generation_config.json", "config.json")]
    assert named == [stops, stops[0]]
    assert "`` `<img src=x>`.jsonl ``" in (out / "README.md").read_text()


@pytest.mark.slow
def test_a_push_is_private_and_is_the_export(taught, hub, tmp_path):
    result = command("push", taught, "cafe/orders", "--merge", env=hub.environment)
    assert (result.returncode, result.stdout.strip().endswith("/cafe/orders"), hub.private) == (0, True, True), (
        result.stderr
    )
    invoked("export", taught, tmp_path / "out", "--merge")
    assert hub.files == {file.name: file.read_bytes() for file in Path(tmp_path, "out").iterdir()} | {
        "LICENSE": b"mine"
    }


def test_a_gguf_file_is_pushed_and_a_refused_export_makes_no_repository(config, hub, pushed, tmp_path):
    refused = pushed(train(config, "adapter.type=prompt").output, "--merge")
    assert ("cannot-merge" in refused.stderr, hub.private) == (True, None), refused.stderr
    writer = GGUFWriter(file := tmp_path / "a.gguf", "llama")
    writer.add_tensor("output.weight", np.ones((2, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert (pushed(file, "--public").returncode, hub.private, hub.files["a.gguf"]) == (0, False, file.read_bytes())


def test_nothing_goes_to_a_public_repository_unasked(taught, hub, pushed):
    hub.private = False
    result = pushed(taught, "--merge")
    assert (result.returncode, "add --public" in result.stderr, len(hub.files)) == (2, True, 2), result.stderr
    assert "others do not have" in pushed(taught).stderr
