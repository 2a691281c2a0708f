import shutil

import pytest
import yaml

from surefit.commands.load_config import read_config
from surefit.compat import convert
from surefit.compat.yaml_output import as_yaml
from surefit.config import Draft
from surefit.training.run_folder import RunFolder

from aligning import write_chatllamas_data
from running import SHARED, Heard, assert_same_run, needs_shared, refusal, summary, train

pytestmark = needs_shared

OLDER, NEWER = SHARED.parent / "cases" / "rlhf" / "config.yaml", SHARED.parent / "configs" / "chatllama" / "config.yaml"


def test_the_stages_own_value_wins_with_a_warning_that_names_both():
    heard = Heard()
    found = read_config(OLDER, ["parallel.processes=2"], heard, to_run=False, stage="ACTOR")
    assert (found.optimizer.lr, found.train.batch_size, found.parallel.offload) == (9e-6, 4, "optimizer")
    rate, offload, batch = heard.warnings
    assert "actor_config.lr is 9e-06" in rate and "ds_config.json line 7: optimizer.params.lr is 0.00015" in rate
    assert "offload_param.device is cpu, which is not used: ZeRO-2" in offload
    assert "actor_config.batch_size is 2, which on 2 ranks is 4" in batch and "train_batch_size is 8" in batch


def test_timesteps_become_steps():
    own = [f"trainer_config.{key}" for key in ("num_examples=2", "update_timesteps=8", "batch_size=4", "epochs=3")]
    heard = Heard()
    found = read_config(NEWER, [*own, "actor_config.max_tokens=500"], heard, to_run=False, stage="RL")
    objective = found.objective
    assert (found.train.steps, found.train.batch_size, objective.minibatches, objective.passes) == (400, 16, 4, 3)
    assert (found.data.max_length, objective.max_new_tokens, objective.min_new_tokens) == (1548, 500, 100)
    assert (objective.entropy_weight, objective.critic_lr, found.parallel.engine) == (0.02, 9e-6, "auto")
    assert "which --type REWARD makes" in heard.notes


@pytest.mark.parametrize("stage", ["ACTOR", "REWARD", "RL"])
def test_rows_are_joined_bare_and_cut_as_there(stage):
    data = read_config(NEWER, [], Heard(), to_run=False, stage=stage).data
    assert (data.chat_template, data.overlong) == ("none", "truncate")
    assert {"context", "*"} <= set(data.ignore)


def test_mistakes():
    assert "use ACTOR, REWARD, RL or ALL" in refusal("bad-config", read_config, NEWER, [], Heard(), stage="critic")
    assert "did you mean actor_config.lr?" in refusal("bad-config", read_config, NEWER, ["actor_config.lrr=1"], Heard())
    assert "Meta's own" in refusal("unsupported", read_config, NEWER, ["actor_config.model=llama-7B"], Heard())


@pytest.mark.slow
@pytest.mark.drill("C1")
def test_all_stages_with_peft_and_the_same_converted(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chatllamas_data()
    shutil.copytree(NEWER.parent, "artifacts/config")
    own = [f"{section}_config.model={model('opt')}" for section in ("actor", "reward")]
    own += [
        "actor_config.peft_enable=true",
        "actor_config.max_sequence_length=128",
        "reward_config.max_sequence_length=128",
    ]
    own += [
        "trainer_config.update_timesteps=4",
        "actor_config.max_tokens=6",
        "actor_config.min_tokens=2",
        "train.steps=2",
    ]
    (tmp_path / "ours.yml").write_text(text := as_yaml(convert(Draft.read(NEWER), own), is_fragment=False))
    assert list(yaml.safe_load(text)["stages"]) == ["actor", "reward", "rl"]
    train(NEWER, *own)
    train("ours.yml", "output=converted")
    for stage in ("actor", "reward", "rl"):
        assert_same_run(f"models/{stage}", f"converted/{stage}")
    adapter = RunFolder("models/rl").config().adapter
    assert (adapter.rank, adapter.alpha, adapter.init_from) == (8, 32, "models/actor/model")
    heard = Heard()
    train(NEWER, *own, stage="RL", heard=heard)
    assert "already done" in heard.notes and summary("models")["status"] == "done"
