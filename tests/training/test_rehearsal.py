"""The rehearsal reloads its export, and the plan asks for all the room that a resumed run takes."""

import json
import shutil
from pathlib import Path

import pytest

from surefit.api import check_with
from surefit.checks.disk import folder_size_bytes
from surefit.training import final_export, rehearsal

from running import Heard, refusal, summary, train


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "spoil"),
    [
        ("adapter=null", lambda folder: halve(folder / "model.safetensors")),
        ("adapter=null", lambda folder: edit(folder / "config.json", num_hidden_layers=3)),
        ("model.config.hidden_act=gelu", lambda folder: edit(folder / "config.json", hidden_act="silu")),
        ("adapter={}", lambda folder: edit(folder / "adapter_config.json", lora_alpha=1)),
        ("adapter={}", lambda folder: edit(folder / "adapter_config.json", r=3)),
        ("adapter={}", lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")),
    ],
)
def test_an_export_that_would_not_reload_stops_the_run_before_its_first_step(config, monkeypatch, setting, spoil):
    write_model, heard = final_export.write_model, Heard()

    def spoiled(config, corpus, folder, *arguments):
        write_model(config, corpus, folder, *arguments)
        spoil(folder)

    for module in (final_export, rehearsal):
        monkeypatch.setattr(module, "write_model", spoiled)
    refusal("export-mismatch", train, config, setting, heard=heard)
    assert (heard.steps, summary(config["output"])["status"]) == ([], "refused")


@pytest.mark.slow
@pytest.mark.parametrize("rehearsal", ["true", "false"])
def test_the_plan_of_a_resumed_run_has_room_for_every_save_that_is_left(config, rehearsal):
    config["train"] |= {"steps": 9, "save_every": 4, "keep_checkpoints": 9}
    output = Path(config["output"])
    with pytest.raises(KeyboardInterrupt):
        train(config, heard=Heard(terminate_at=5))
    before = folder_size_bytes(output)
    plan = check_with(config, ["watchdog.enabled=false", f"checks.rehearsal={rehearsal}"], Heard())
    train(config)
    assert plan.disk == pytest.approx(folder_size_bytes(output) - before, rel=0.05)


def test_a_run_that_has_only_its_export_left_asks_for_room_for_it(config):
    run = train(config).output
    exported = (run / "model" / "model.safetensors").stat().st_size
    shutil.rmtree(run / "model")
    (run / "summary.json").unlink()
    assert check_with(config, ["watchdog.enabled=false"], Heard()).disk == pytest.approx(exported, rel=0.05)
