"""A checkpoint, or a run that has stopped, stands wherever a model does."""

import shutil

import pytest
import tickets
import torch
from safetensors.torch import load_file

from surefit.core.diagnoses import Interrupted

from running import Heard, invoked, metrics, snapshot, train, weights


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["null", "{rank: 4}", "{type: prompt}"])
def test_a_checkpoint_exports_as_a_run_that_ended_there(config, tmp_path, adapter):
    shared = f"adapter={adapter}", "optimizer.schedule=constant"
    long, short = (
        train(config, *shared, "train.save_every=2"),
        train(config, *shared, "train.steps=2", f"output={tmp_path}/short"),
    )
    before, result = snapshot(long.output), invoked("export", long.output / "checkpoints" / "step-2", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    (file,) = (tmp_path / "out").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), weights(short.output), rtol=0, atol=0)
    assert "for 2 steps" in (tmp_path / "out" / "README.md").read_text()
    assert snapshot(long.output) == before


@pytest.mark.slow
def test_a_stopped_run_answers_and_is_scored_and_still_resumes(on_tickets, tmp_path):
    with pytest.raises(Interrupted):
        train(on_tickets, "train.eval_every=30", heard=Heard(terminate_at=30))
    run, row = tmp_path / "run", tickets.rows(1)[0]
    result = invoked("generate", run, "--prompt", row["text"])
    assert (result.stdout, "its checkpoint of step 30 is used" in result.stderr) == (row["category"] + "\n", True)
    assert invoked("chat", run, typed=row["text"] + "\n").stdout == result.stdout
    found = tickets.evaluated(run)
    assert train(on_tickets, "train.eval_every=30").step == 40
    assert found["scores"]["loss"]["run"] == pytest.approx(metrics(run, "eval_loss")[1], rel=1e-4)


def test_a_checkpoints_card_does_not_claim_the_runs_verdict(router, tmp_path):
    invoked("export", router / "checkpoints" / "step-20", tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "for 20 steps" in card and "Verdict" not in card and "accuracy" not in card


def test_a_checkpoint_that_is_damaged_or_alone_is_refused(router, tmp_path):
    checkpoint = shutil.copytree(router, tmp_path / "run") / "checkpoints" / "step-20"
    alone = shutil.copytree(checkpoint, tmp_path / "step-20")
    (checkpoint / "state.safetensors").write_bytes(b"")
    assert "error[bad-checkpoint]" in invoked("generate", checkpoint, "--prompt=a").stderr
    assert "outside its run" in invoked("generate", alone, "--prompt=a").stderr
