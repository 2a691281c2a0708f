"""A user's objective or loss gives what the built-in one does, and its mistakes are named."""

import json
import re
from pathlib import Path

import pytest

import aligning
import tiny
from running import Heard, assert_like_run, assert_same_run, invoked, metrics, refusal, summary, train

pytestmark = pytest.mark.filterwarnings("ignore:Field name")  # pydantic warns of the class Shadowing
OWN = """
import torch, surefit
from torch.nn.functional import logsigmoid

def cross_entropy(log_probs):
    return -log_probs

def sigmoid(chosen, rejected, reference_chosen, reference_rejected, beta):
    return -logsigmoid(beta * ((chosen - reference_chosen).sum() - (rejected - reference_rejected).sum()))

def clipped(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))

def below_zero(log_probs):
    return -log_probs - 100

class SFT(surefit.Objective):
    def count(self, examples):
        return sum(self.policy.inputs.supervised(examples))

    def loss(self, batch):
        return -torch.cat(self.log_probs(batch)).sum()

class DPO(surefit.Objective):
    class Settings(surefit.Objective.Settings):
        formats = ("preference",)
        uses_reference = True
        margin: float = 0.1
        api_key: str = ""

    def loss(self, batch):
        pairs = zip(self.log_probs(batch), self.reference_log_probs(batch))
        ratios = torch.stack([(policy - reference).sum() for policy, reference in pairs])
        return -logsigmoid(self.settings.margin * (ratios[::2] - ratios[1::2])).sum()

class Reward(surefit.Objective):
    class Settings(surefit.Objective.Settings):
        formats = ("preference",)
        trains_score_head = True

    def loss(self, batch):
        scores = self.scores(batch)
        return -logsigmoid(scores[::2] - scores[1::2]).sum()

class Stateful(SFT):
    weight = 1.0

    def loss(self, batch):
        return self.weight * super().loss(batch)

    def step(self, examples, lr, number):
        self.weight *= 0.9
        return super().step(examples, lr, number) | {"weight": torch.tensor(self.weight)}

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]

class Mean(SFT):
    def loss(self, batch):
        return -torch.cat(self.log_probs(batch)).mean()

class Raising(SFT):
    def loss(self, batch):
        return 1 / 0

class Detached(SFT):
    def loss(self, batch):
        return super().loss(batch).detach()

class Unreferenced(SFT):
    def loss(self, batch):
        return self.reference_log_probs(batch)

class Tensors(SFT):
    def state_dict(self):
        return {"a": torch.ones(1)}

class MeanOfRatios(DPO):
    def loss(self, batch):
        pairs = zip(self.log_probs(batch), self.reference_log_probs(batch))
        return torch.stack([(reference - policy).sum() for policy, reference in pairs])[::2].mean()

class MeanMetric(SFT):
    def loss(self, batch):
        return {"loss": super().loss(batch), "share": torch.ones(len(batch)).mean()}

class Shadowing(SFT):
    class Settings(surefit.Objective.Settings):
        new_tokens: int = 7

class NoArguments(SFT):
    def __init__(self):
        pass

class Uninitialized(SFT):
    def __init__(self, *arguments):
        pass

class Overwriting(SFT):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.state = {}

class Silent(SFT):
    def step(self, examples, lr, number):
        super().step(examples, lr, number)

class OneRate(SFT):
    class Settings(surefit.Objective.Settings):
        rates = {"lora": 1e-4}

class Empty(surefit.Objective):
    pass

def misnamed(logprobs):
    return -logprobs

def a_float(log_probs):
    return 1.0

def no_beta(chosen, rejected):
    return rejected.sum() - chosen.sum()
"""


@pytest.fixture
def own(tmp_path):
    (file := tmp_path / "own.py").write_text(OWN)
    return lambda name: f"{file}:{name}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "built_in", "key", "name"),
    [
        ("config", "{type: sft}", "loss", "cross_entropy"),
        ("on_pairs", "{type: dpo, beta: 0.3, sft_weight: 0.1}", "loss", "sigmoid"),
        ("on_prompts", "{type: grpo, group_size: 3, passes: 2, average: answers}", "loss", "clipped"),
        ("on_prompts", "{type: ppo, passes: 2}", "loss", "clipped"),
        ("config", "{type: sft}", "type", "SFT"),
        ("on_pairs", "{type: dpo}", "type", "DPO"),
        ("on_pairs", "{type: reward}", "type", "Reward"),
    ],
)
def test_written_by_a_user_it_gives_the_built_in_result(request, own, tmp_path, rows, built_in, key, name):
    config = request.getfixturevalue(rows)
    settings = [f"objective.{each.replace(': ', '=')}" for each in built_in.strip("{}").split(", ")]
    settings += ["optimizer={name: sgd, lr: 0.02}", "train.micro_batch_tokens=150"]
    expected = train(config, *settings, f"output={tmp_path / 'built-in'}").output
    found = train(config, *settings, f"objective.{key}={own(name)}").output
    for metric in ("loss", "grad_norm", "eval_loss"):
        assert metrics(found, metric) == pytest.approx(metrics(expected, metric), rel=1e-3, abs=1e-5)
    if rows == "config":
        assert_like_run(found, expected, 1e-3)


def test_state_and_keys_survive_a_resume_from_the_runs_own_config(config, own, tmp_path):
    settings = f"objective.type={own('Stateful')}", "train.steps=5"
    unbroken = train(config, *settings, f"output={tmp_path / 'unbroken'}").output
    assert metrics(unbroken, "weight") == pytest.approx([0.9**n for n in range(1, 6)])
    with pytest.raises(KeyboardInterrupt):
        train(config, *settings, heard=Heard(terminate_at=2))
    (tmp_path / "own.py").write_text(OWN + "# mended\n")
    train(Path(config["output"], "config.yaml"), heard=(heard := Heard()))
    assert_same_run(config["output"], unbroken)
    assert any("has changed since the checkpoint" in text for text in heard.warnings)


@pytest.mark.slow
def test_a_key_is_kept_though_a_built_in_objective_has_it_as_a_default(on_pairs, own):
    run = train(on_pairs, f"objective={{type: '{own('DPO')}', margin: 0.5}}").output
    train(run / "config.yaml", "train.steps=4")
    assert summary(run)["definition"]["config"]["objective"]["margin"] == 0.5
    assert "margin was 0.5" in refusal("run-changed", train, run / "config.yaml", "objective.margin=2")


@pytest.mark.slow
def test_a_finished_run_is_used_without_its_code_and_publishes_no_path_or_secret(on_pairs, own, tmp_path):
    run = train(on_pairs, f"objective={{type: '{own('DPO')}', api_key: hunter2hunter2}}").output
    assert "--trust-remote-code" in invoked("eval", run).stderr
    assert "DPO loss" in invoked("eval", run, "--trust-remote-code", "--limit=1").stdout
    (tmp_path / "own.py").write_text("raise SystemExit")
    for arguments in (["generate", run, "--prompt=Hi"], ["report", run], ["export", run, tmp_path / "out"]):
        assert invoked(*arguments).returncode == 0
    assert not [file for file in (tmp_path / "out").iterdir() if b"own.py" in file.read_bytes()]
    assert not [file for file in run.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def test_a_loss_below_zero_raises_no_alarm(config, own):
    train(config, f"objective.loss={own('below_zero')}", "train.steps=12", heard=(heard := Heard()))
    assert max(metrics(config["output"], "loss")) < -90 and not heard.warnings


@pytest.mark.parametrize(
    ("key", "name", "said"),
    [
        ("type", "Mean", "loss that is not a sum"),
        ("type", "MeanOfRatios", "loss that is not a sum"),
        ("type", "MeanMetric", "share that is not a sum"),
        ("type", "Shadowing", "key called new_tokens"),
        ("type", "NoArguments", r"make it __init__\(self, config, policy, engine\)"),
        ("type", "Uninitialized", "does not call super"),
        ("type", "Overwriting", "sets self.state"),
        ("type", "Silent", "returns None from `step`"),
        ("type", "OneRate", "full, lora and prompt"),
        ("type", "Raising", r"own.py line \d+\n.*ZeroDivisionError"),
        ("type", "Detached", "does not depend on the policy"),
        ("type", "Unreferenced", "uses_reference"),
        ("type", "Tensors", "JSON values"),
        ("type", "Empty", "has no method `loss`"),
        ("type", "cross_entropy", "use objective.loss"),
        ("type", "Statful", "did you mean Stateful"),
        ("loss", "misnamed", "`logprobs`.*\n.*log_probs"),
        ("loss", "a_float", "did not return a tensor"),
    ],
)
def test_a_mistake_is_named_before_step_1(config, on_pairs, own, key, name, said):
    config = on_pairs if name == "MeanOfRatios" else config
    assert re.search(said, refusal("bad-objective", train, config, f"objective.{key}={own(name)}"))
    assert summary(config["output"])["status"] == "refused"


def test_no_key_is_ignored(config, on_pairs, on_prompts, own):
    for source, settings, said in [
        (on_pairs, [f"objective.type={own('DPO')}", "objective.margn=1"], "did you mean objective.margin"),
        (on_pairs, [f"objective.type={own('DPO')}", "objective.margin=wide"], "valid number"),
        (on_pairs, [f"objective.type={own('DPO')}", "adapter.dropout=0.1"], "has no effect under DPO"),
        (on_pairs, [f"objective.loss={own('no_beta')}", "objective.beta=0.5"], "does not take `beta`"),
        (on_pairs, [f"objective.loss={own('sigmoid')}", "objective.label_smoothing=0.1"], "does not use"),
        (config, [f"objective.loss={own('cross_entropy')}", "objective.label_smoothing=0.1"], "built-in loss"),
        (on_prompts, [f"objective.loss={own('clipped')}", "objective.passes=2", "objective.clip=0.1"], "built-in loss"),
        (config, ["objective.loss=ipo"], "unless objective.type is dpo"),
    ]:
        assert said in refusal("bad-config", train, source, *settings)
    assert "there is no file" in refusal("bad-objective", train, config, "objective.type=absent.py:A")


def test_it_is_one_stage_among_others(config, judged, own):
    stages = {"sft": {}, "own": {"data": judged["pairs"], "objective": {"type": own("DPO"), "margin": 0.2}}}
    assert train(config | {"stages": stages}).step == 3
    stages["own"]["objective"] = {"type": own("Reward")}
    assert "a run of its own" in refusal(
        "bad-config", train, config | {"stages": stages, "output": config["output"] + "2"}
    )


@pytest.mark.slow
def test_the_manuals_objective_is_the_examples(on_pairs, tmp_path):
    code = re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs" / "extending.md").read_text(), re.S)[-1]
    (tmp_path / "manual.py").write_text(code)
    found = train(on_pairs, f"objective.type={tmp_path}/manual.py:SLiC", "train.steps=10").output
    example = {"type": aligning.CUSTOM_OBJECTIVE, "sft_weight": 0}
    assert_like_run(
        found, train(on_pairs, f"objective={json.dumps(example)}", "train.steps=10", f"output={tmp_path / 'b'}").output
    )
    before, after = metrics(found, "eval_loss")
    assert after < before
