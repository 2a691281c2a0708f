"""Every objective on every engine gives the result of one process."""

import json
from pathlib import Path

import pytest

import aligning
from running import LAYOUTS, Heard, assert_like_run, assert_same_run, metrics, pairwise, train

ENGINES = ["ddp", "fsdp", "zero2", "zero3"]
METHODS = {"full": "adapter=null", "lora": "adapter={rank: 4}"}
CUSTOM = {
    "a user's objective": ("dpo", f"objective={{type: '{aligning.CUSTOM_OBJECTIVE}'}}"),
    "a user's sft loss": ("sft", f"objective.loss={aligning.CUSTOM_LOSSES}:dft"),
    "a user's dpo loss": ("dpo", f"objective.loss={aligning.CUSTOM_LOSSES}:apo"),
    "a user's grpo loss": ("grpo", f"objective.loss={aligning.CUSTOM_LOSSES}:reinforce"),
}
BUILT_IN = [*aligning.OBJECTIVES, "ppo with a critic"]
CASES = [*BUILT_IN, *CUSTOM]
QUICK = [("dpo", "fsdp", "full"), ("grpo", "zero3", "lora")]
QUICK_CUSTOM = [("a user's objective", "ddp", "lora")]


@pytest.fixture
def config(config, model):
    """Two steps with an odd number of examples, in several micro-batches. Adam would make much of rounding."""
    train = config["train"] | {"steps": 2, "batch_size": 5, "micro_batch_tokens": 130}
    return config | {
        "model": {"name": model(stops=40)},
        "train": train,
        "optimizer": {"name": "sgd", "lr": 0.02, "momentum": 0.5},
    }


@pytest.fixture
def settings(judged, classifier):
    def overrides(case):
        if case in CUSTOM:
            return [*(overrides(CUSTOM[case][0]) if CUSTOM[case][0] != "sft" else ()), CUSTOM[case][1]]
        name = case.split()[0]
        if name not in ("ppo", "grpo"):
            return [f"data={json.dumps(judged['pairs'])}", *aligning.OBJECTIVES[name]]
        rewards = [aligning.function("letters"), {"model": classifier("bert", labels=2), "label": "LABEL_1"}]
        objective = {"max_new_tokens": 8, "rewards": rewards} | ({"critic": classifier()} if "critic" in case else {})
        return [
            f"data={json.dumps(judged['prompts'])}",
            f"objective={json.dumps(objective)}",
            *aligning.OBJECTIVES[name],
        ]

    return overrides


@pytest.mark.parametrize(
    ("case", "layout", "method"),
    pairwise(BUILT_IN, LAYOUTS, METHODS, quick=QUICK) + pairwise(CUSTOM, ENGINES, METHODS, quick=QUICK_CUSTOM),
)
def test_two_ranks_match_one_process(config, ranks, alone, settings, case, layout, method):
    overrides, heard = (*settings(case), METHODS[method]), Heard()
    ranks(2).train(config, *overrides, LAYOUTS[layout], f"checks.rehearsal={layout in ENGINES}", heard=heard)
    assert_like_run(config["output"], alone(*overrides), 1e-3, least=1e-2)
    assert min(metrics(config["output"], "grad_norm")) > 0


@pytest.mark.parametrize(
    ("kind", "layout", "method"),
    pairwise(["t5", "gpt2"], ENGINES, ["adapter={type: prompt, virtual_tokens: 3}", "adapter=null"]),
)
def test_ranks_with_no_prompt_or_shorter_answers_keep_step(config, model, ranks, alone, settings, kind, layout, method):
    overrides = (
        *settings("grpo"),
        f"model.name={model(kind, stops=40)}",
        method,
        "train.batch_size=2",
        "objective.max_new_tokens=20",
    )
    ranks(3).train(config, *overrides, LAYOUTS[layout])
    assert_like_run(config["output"], alone(*overrides), 1e-3, least=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_each_rank_samples_and_rewards_its_own_prompts(config, ranks, settings, tmp_path, layout):
    (tmp_path / "spy.py").write_text(
        "import os\n"
        "def reward(completions, number, log):\n"
        "    print(os.environ['RANK'], *sorted(set(number)), file=open(log, 'a'), flush=True)\n"
        "    return [len(text) for text in completions]\n"
    )
    rewards = [{"function": f"{tmp_path}/spy.py:reward", "options": {"log": str(tmp_path / "log")}}]
    once = "train.steps=1", "checks.rehearsal=false", "data.eval=null", "data.shuffle=false"
    ranks(2).train(config, *settings("grpo"), f"objective.rewards={json.dumps(rewards)}", *once, LAYOUTS[layout])
    assert sorted((tmp_path / "log").read_text().splitlines()) == ["0 0 2 4", "1 1 3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "first", "second"),
    [(case, *pair) for case in CASES for pair in (("zero3", "fsdp"), ("fsdp", "zero2"))],
)
def test_resuming_on_another_layout(config, ranks, alone, settings, case, first, second):
    ranks(2).train(config, *settings(case), METHODS["full"], LAYOUTS[first], stop_at=1)
    ranks(2).train(config, *settings(case), METHODS["full"], LAYOUTS[second])
    assert_like_run(config["output"], alone(*settings(case), METHODS["full"]), 1e-3, least=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_stopped_and_resumed_is_unbroken(config, settings, tmp_path, case):
    overrides = *settings(case), "optimizer={lr: 1e-3}", "train.steps=6"
    with pytest.raises(KeyboardInterrupt):
        train(config, *overrides, heard=Heard(terminate_at=4))
    train(config, *overrides)
    assert_same_run(config["output"], train(config, *overrides, f"output={tmp_path / 'unbroken'}").output)
    samples = [
        [path.read_text() for path in Path(run).glob("samples.jsonl")]
        for run in (config["output"], tmp_path / "unbroken")
    ]
    assert samples[0] == samples[1]
