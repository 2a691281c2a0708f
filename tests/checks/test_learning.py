"""A run that learned nothing is not done, however short and however often it is run. A healthy one gets no alarm."""

import math
from pathlib import Path

import pytest
import torch

from surefit.checks.guards import Guards
from surefit.data.examples import Pair

import aligning
from running import LAYOUTS, Heard, prepared, refusal, summary, train, trainer_of, write_rows

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_stops_every_time(code, config, *overrides):
    """The second attempt resumes from the step before the last."""
    for _ in range(2):
        text = refusal(code, train, config, *overrides, "train.save_every=1", "checks.rehearsal=false")
        assert summary(config["output"])["status"] == "stopped"
        assert not Path(config["output"], "model").exists()
    return text


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["train.steps=1", "optimizer.decay_end=0"],
        ["train.steps=2", "optimizer.decay_end=0", "adapter.type=prompt"],
        ["train.steps=2", "optimizer={lr: 1e-12, warmup_steps: 9}", "adapter={}"],
        ["train.steps=3", "optimizer={lr: 0.1, eps: 1e15, warmup_steps: 9, weight_decay: 0.2, lr_factors: {mlp: 2}}"],
        ["train.steps=2", "optimizer.lr=auto", "adapter.alpha=1e-6"],
    ],
    ids=" ".join,
)
def test_a_short_run_that_leaves_the_model_as_it_was(config, overrides):
    assert_stops_every_time("weights-still", config, *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("objective", aligning.OBJECTIVES)
def test_a_rate_of_zero_under_each_objective(on_pairs, on_prompts, objective):
    config = on_prompts if objective in ("grpo", "ppo") else on_pairs
    settings = *aligning.OBJECTIVES[objective], "train.steps=2", "optimizer.decay_end=0", "data.eval=null"
    assert "those that the run began with" in assert_stops_every_time("weights-still", config, *settings)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "zero3"])
def test_weights_that_only_decay_in_shards(config, ranks, layout):
    settings = "optimizer={lr: 0.1, eps: 1e15, warmup_steps: 9, weight_decay: 0.2}", "train.steps=2", LAYOUTS[layout]
    assert "those that the run began with" in refusal("weights-still", ranks(2).train, config, *settings)


@pytest.mark.parametrize(
    "objective", ["{type: dpo}", "{type: dpo, loss: orpo}", "{type: dpo, loss: kto}", "{type: reward}"]
)
def test_pairs_whose_sides_are_the_same(on_pairs, objective):
    """Given to the objective directly, since reading the rows may refuse them first."""
    ready = prepared(on_pairs, f"objective={objective}")
    run = trainer_of(ready)
    guards = Guards(run.objective)
    run.objective.step([Pair.of(each.plain, each.plain) for each in ready.corpus.steps.examples(1)], 1e-3)
    refusal("nothing-to-learn", guards.at_end, 1)


def test_pairs_that_all_contradict_each_other(on_pairs, tmp_path):
    rows = aligning.pairs(4)
    rows += [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    data = f"data={{train: {write_rows(tmp_path / 'rows.jsonl', rows)}}}"
    assert_stops_every_time("nothing-to-learn", on_pairs, data, "train.steps=2")


def test_scores_that_are_all_the_same(on_pairs, tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "score": 3} for row in aligning.pairs(8)]
    settings = f"data={{train: {write_rows(tmp_path / 'rows.jsonl', rows)}}}", "objective.type=reward", "train.steps=2"
    assert "have the score 3" in assert_stops_every_time("nothing-to-learn", on_pairs, *settings)


def nan(completions, **_):
    return [math.nan] * len(completions)


def one_of_each_group(completions, **_):
    return [None if n % 8 else n for n in range(len(completions))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "rewards", "overrides"),
    [
        ("bad-reward", [f"{__file__}:nan"], ["train.steps=1"]),
        ("bad-reward", [f"{__file__}:nan"], ["objective.type=ppo"]),
        ("bad-reward", [f"{__file__}:nan", f"{aligning.__file__}:letters"], []),
        ("flat-rewards", [f"{__file__}:one_of_each_group"], ["objective.entropy_weight=0.1", "train.batch_size=1"]),
        ("flat-rewards", [f"{aligning.__file__}:constant"], ["objective.type=ppo", "train.batch_size=1"]),
    ],
    ids=["nan", "nan-ppo", "nan-in-a-mix", "none-to-compare", "constant-ppo"],
)
def test_rewards_that_teach_nothing(on_prompts, code, rewards, overrides):
    on_prompts["objective"]["rewards"] = [{"function": each} for each in rewards]
    assert_stops_every_time(code, on_prompts, "data.eval=null", "train.steps=2", *overrides)


def test_a_run_of_nan_rewards_is_not_saved_by_its_rehearsal(on_prompts):
    on_prompts["objective"]["rewards"] = [{"function": f"{__file__}:nan"}]
    refusal("bad-reward", train, on_prompts, "data.eval=null")


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["adapter={};optimizer={weight_decay: 0.1}", "optimizer={warmup_steps: 100}"])
@pytest.mark.parametrize("objective", ["sft", *aligning.OBJECTIVES])
def test_one_healthy_step_at_the_automatic_rate_is_quiet(config, on_pairs, on_prompts, objective, settings):
    config = {"sft": config, "grpo": on_prompts, "ppo": on_prompts}.get(objective, on_pairs)
    heard, short = Heard(), ("train.steps=1", "data.eval=null", "checks.rehearsal=false")
    assert train(config, *aligning.OBJECTIVES.get(objective, ()), *settings.split(";"), *short, heard=heard).step == 1
    assert [text for text in heard.warnings if "warmup_steps" not in text] == []


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_an_untrained_model_is_named(config, model, kind):
    heard = Heard()
    train(config, f"model.name={model(kind)}", "train.steps=1", "checks.rehearsal=false", heard=heard)
    assert "the model is untrained" in heard.notes


@pytest.mark.slow
@pytest.mark.pretrained
def test_a_pretrained_model_is_called_untrained_only_once_it_is_damaged(config, tmp_path):
    def start(run, ready):
        examples = [each for sample in ready.corpus.samples for each in sample.examples]
        return run.objective.check_start(examples, run.objective.probe_loss(examples))

    texts = {"My card was charged twice.": "billing", "The app will not open.": "technical", "Who are you?": "other"}
    rows = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in texts.items()
    ]
    ready = prepared(
        config, f"model.name={SMOL}", f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "adapter={}"
    )
    run = trainer_of(ready, plain=True)
    examples = ready.corpus.samples[0].examples
    assert run.objective.probe_loss(examples) > 0.95 * math.log(ready.architecture.text.vocab_size)
    assert "guessing" not in start(run, ready)
    torch.manual_seed(0)
    torch.nn.init.normal_(run.model.base.get_input_embeddings().weight, std=0.1)
    assert "the model is untrained or damaged" in start(run, ready)
