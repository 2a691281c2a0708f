"""DPO's reference scores take bounded memory, and no room in a checkpoint."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from surefit.checkpoint.state import TensorShard
from surefit.objectives import dpo, reference

from running import Heard, assert_same_run, prepared, train, trainer_of


def test_checkpoints_do_not_grow(on_pairs):
    train(on_pairs, "train.save_every=1")
    files = sorted(Path(on_pairs["output"]).glob("checkpoints/*/state.safetensors"))
    assert len(files) == 3
    assert len({sum(tensor.numel() for tensor in load_file(file).values()) for file in files}) == 1


@pytest.mark.slow
def test_the_cache_is_bounded_and_its_size_changes_no_result(on_pairs, monkeypatch, tmp_path):
    settings = "train.steps=12", "train.eval_every=4"
    train(on_pairs, *settings, f"output={tmp_path / 'roomy'}")
    monkeypatch.setattr(reference, "MOST_CACHED_TOKENS", 10)
    train(on_pairs, *settings)
    assert_same_run(on_pairs["output"], tmp_path / "roomy")
    ready = prepared(on_pairs)
    objective = trainer_of(ready).objective
    sizes = [sum(each.supervised() for each in ready.corpus.steps.examples(step)) for step in (1, 2, 3)]
    monkeypatch.setattr(reference, "MOST_CACHED_TOKENS", sum(sizes) - 1)
    for step in (1, 2, 3):
        objective.step(ready.corpus.steps.examples(step), 1e-3)
    assert sum(len(each) for batch in objective.reference._cache.values() for each in batch.values()) == sum(sizes[1:])


@pytest.mark.slow
def test_a_checkpoint_that_holds_the_cache_resumes(on_pairs, monkeypatch, tmp_path):
    def with_cache(self, state=dpo.DPO.state):
        found = state(self)
        found.tensors["reference/keys"] = TensorShard.whole(torch.tensor([7, 8]))
        found.tensors["reference/log_probs"] = TensorShard.whole(torch.tensor([-1.0, -2.0]))
        return found

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dpo.DPO, "state", with_cache)
        train(on_pairs, "train.steps=8", heard=Heard(terminate_at=6))
    assert "reference/keys" in load_file(Path(on_pairs["output"], "checkpoints/step-6/state.safetensors"))
    train(on_pairs, "train.steps=8")
    assert_same_run(on_pairs["output"], train(on_pairs, "train.steps=8", f"output={tmp_path / 'unbroken'}").output)
