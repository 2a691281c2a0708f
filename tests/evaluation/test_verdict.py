"""What a run says of itself at its end."""

import json
import random
import shutil

import pytest
import tickets
from tickets import finding

from surefit.api import check_with
from surefit.core.diagnoses import Interrupted
from surefit.evaluation.findings import on_checkpoints

import tiny
from running import (
    LAYOUTS,
    Heard,
    assert_same_run,
    covering,
    invoked,
    metrics,
    refusal,
    summary,
    train,
    weights,
    write_rows,
)


def scores_of(run):
    return json.loads((run / "eval.json").read_text())


def test_a_model_that_learned_is_called_better_everywhere(router, tmp_path):
    outcome = summary(router)["outcome"]
    assert (outcome["verdict"], outcome["metric"], outcome["start"], outcome["end"]) == ("better", "accuracy", 0, 100)
    assert (outcome["baseline"], scores_of(router)["outcome"]) == (37.5, outcome)
    assert (finding(outcome, "stopping")["end"], finding(outcome, "near copies")["concern"]) == (100, False)
    assert finding(outcome, "general text")["concern"]  # Every weight was trained, on four words.
    assert metrics(router, "eval_accuracy") == [0, 100]
    invoked("export", router, tmp_path / "out")
    assert f"**Better than the start.** {outcome['text']}" in (tmp_path / "out" / "README.md").read_text()


def test_a_model_that_unlearned_is_called_worse(router, on_tickets, tmp_path):
    rows = [row | {"category": "account"} for row in tickets.rows(50)]
    data = {
        "train": tickets.write_csv(tmp_path / "a.csv", rows),
        "eval": on_tickets["data"]["train"],
        "eval_share": None,
    }
    on_tickets["data"] |= data
    outcome = train(
        on_tickets, f"model.name={router}", "train.steps=10", "eval.answers=40", heard=(heard := Heard())
    ).outcome
    assert (outcome["verdict"], outcome["start"]) == ("worse", 100)
    assert finding(outcome, "never predicted")["labels"] == ["billing", "shipping", "returns"]
    assert "The model never predicts 3 of the 4 labels" in heard.notes


def shuffled_labels(model, folder, seed):
    rows = tickets.rows(240)
    labels = random.Random(seed).sample([row["category"] for row in rows], len(rows))
    return tickets.config_for(model, folder, [row | {"category": own} for row, own in zip(rows, labels, strict=True)])


@pytest.mark.parametrize("seed", covering([[seed] for seed in range(5)], lambda seed: not seed))
def test_a_run_on_shuffled_labels_does_not_beat_the_commonest(model, tmp_path, seed):
    outcome = train(shuffled_labels(model(), tmp_path, seed)).outcome
    assert outcome["interval"][0] > 0  # It has learned to write a label, which the starting model never does.
    assert (outcome["verdict"], "not shown to beat that" in outcome["text"]) == ("not-shown", True)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["labels", "text", "pairs"])
def test_over_twenty_seeds_a_run_that_changes_nothing_is_seldom_called_better(on_tickets, on_pairs, tmp_path, task):
    """The labels' run starts half right, so that its answers can change either way."""
    config = on_pairs if task == "pairs" else on_tickets
    if task == "labels":
        config["model"]["name"] = str(train(config, "train.steps=14", f"output={tmp_path / 'start'}").output)
    if task == "text":
        rows = [{"prompt": row["output"], "completion": row["instruction"]} for row in tiny.orders()]
        config |= {
            "data": {"train": write_rows(tmp_path / "a.jsonl", rows), "eval_share": 12},
            "eval": {"max_new_tokens": 4},
        }
    quiet = (
        "train.steps=2",
        "optimizer.lr=1e-6",
        "checks.rehearsal=false",
        "checks.warn=[weights-still, nothing-to-learn]",
    )
    verdicts = [
        train(config, *quiet, f"train.seed={n}", f"output={tmp_path}/{n}").outcome["verdict"] for n in range(20)
    ]
    assert verdicts.count("better") <= 2


def test_near_copies_of_training_rows_are_counted(config, tmp_path):
    rows = [
        {"prompt": f"{row['text']} and {row['id']} more words follow", "completion": "ok"} for row in tickets.rows(30)
    ]
    held = [row | {"prompt": row["prompt"].upper() + " here!"} for row in rows[:3]]
    held += [{"prompt": f"nothing like it {number}", "completion": "ok"} for number in range(5)]
    config["data"] = {"train": write_rows(tmp_path / "a.jsonl", rows), "eval": write_rows(tmp_path / "b.jsonl", held)}
    found = finding(train(config).outcome, "near copies")
    assert (found["rows"], found["concern"]) == (3, True)
    assert found["detail"] == f"For example, {tmp_path}/b.jsonl line 1 is like {tmp_path}/a.jsonl line 1."


def test_a_better_checkpoint_is_named(config, tmp_path):
    unlike = write_rows(
        tmp_path / "unlike.jsonl", [{"instruction": "Say", "output": "ZQXJ~^" * n} for n in range(1, 6)]
    )
    run = train(
        config,
        f"data.eval={unlike}",
        "train.eval_every=1",
        "train.save_every=1",
        "optimizer={lr: 0.03, schedule: constant}",
        "eval.answers=0",
    )
    found, losses = finding(run.outcome, "earlier checkpoint"), metrics(run.output, "eval_loss")[1:]
    assert found["step"] == 1 + losses.index(min(losses)) < 3
    assert f"checkpoints/step-{found['step']}" in found["detail"]


def test_a_score_can_choose_the_best_step(on_tickets, tmp_path):
    """This score prefers what the loss does not."""
    (tmp_path / "own.py").write_text("def wrong(answer, row):\n    return answer != row['category']\n")
    run = train(on_tickets, f"eval.score={tmp_path}/own.py:wrong", "train.keep_best=score", "train.eval_every=8").output
    scores, best = metrics(run, "eval_score")[1:], summary(run)["exported_step"]
    assert scores[best // 8 - 1] == max(scores) == summary(run)["outcome"]["end"] > scores[-1]


def test_a_broken_score_stops_the_run_before_its_first_step(on_tickets, tmp_path):
    (tmp_path / "own.py").write_text("def parsed(answer):\n    return int(answer)\n")
    text = refusal("bad-score", train, on_tickets, f"eval.score={tmp_path}/own.py:parsed", heard=(heard := Heard()))
    assert (heard.steps, "own.py" in text, "tickets.csv line" in text) == ([], True, True)


@pytest.mark.slow
def test_a_resumed_run_gets_the_verdict_of_the_unbroken_one(router, on_tickets):
    with pytest.raises(Interrupted):
        train(on_tickets, heard=Heard(terminate_at=25))
    run = train(on_tickets).output
    assert_same_run(run, router)
    assert scores_of(run)["by_row"] == scores_of(router)["by_row"]
    assert [summary(run)["outcome"][key] for key in ("start", "text")] == [0, summary(router)["outcome"]["text"]]


@pytest.mark.slow
def test_measuring_leaves_training_as_it_was(on_tickets, tmp_path):
    shared = "adapter={dropout: 0.2}", "train.steps=4", "train.eval_every=2"
    runs = [train(on_tickets, *shared, f"eval.answers={n}", f"output={tmp_path}/{n}").output for n in (0, 40)]
    assert metrics(runs[0], "loss") == metrics(runs[1], "loss")
    assert all((tensor == weights(runs[1])[name]).all() for name, tensor in weights(runs[0]).items())


def test_a_done_run_is_scored_again_under_other_eval_keys(router, tmp_path):
    run = shutil.copytree(router, tmp_path / "run")
    outcome = train(run / "config.yaml", "eval.score=text", heard=(heard := Heard())).outcome
    assert (outcome["metric"], outcome["start"], outcome["end"], heard.steps) == ("exact match", 0, 100, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "metric"),
    [("dpo", "ranking accuracy"), ("reward", "ranking accuracy"), ("grpo", "reward"), ("ppo", "reward")],
)
def test_every_objective_is_judged_by_its_own_measure(on_pairs, on_prompts, objective, metric):
    run = train(on_prompts if metric == "reward" else on_pairs, f"objective.type={objective}", "train.steps=2")
    assert run.outcome["metric"] == metric
    if objective != "dpo":  # whose slight leads count as ties in the verdict alone
        recorded = metrics(run.output, "eval_reward") or [100 * each for each in metrics(run.output, "eval_accuracy")]
        assert [run.outcome["start"], run.outcome["end"]] == pytest.approx(recorded)
    assert invoked("report", run.output).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "adapter"), [("t5", "null"), ("gpt2", "{type: prompt}"), ("llama", "{rank: 4}")])
def test_the_runs_answers_are_those_of_its_exported_model(on_tickets, model, kind, adapter):
    run = train(
        on_tickets, f"model.name={model(kind)}", f"adapter={adapter}", "train.steps=8", "eval.answers=20"
    ).output
    assert scores_of(run)["answers"] == tickets.evaluated(run)["answers"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero3"])
def test_two_ranks_give_the_verdict_of_one(on_tickets, ranks, tmp_path, layout):
    shared = "train.steps=14", "eval.answers=21"
    alone = scores_of(train(on_tickets, *shared, f"output={tmp_path / 'alone'}").output)
    ranks(2).train(on_tickets, *shared, LAYOUTS[layout], "watchdog.enabled=true")
    found = scores_of(tmp_path / "run")
    assert (found["answers"], found["outcome"]["text"]) == (alone["answers"], alone["outcome"]["text"])
    assert finding(found["outcome"], "general text")["end"] == pytest.approx(
        finding(alone["outcome"], "general text")["end"], rel=1e-3
    )


def test_a_checkpoint_that_is_one_row_ahead_is_no_concern():
    few, many = (on_checkpoints({5: 85, 10: 80}, 10, "accuracy", rows, [])[0] for rows in (20, 400))
    assert (few["concern"], many["concern"], "may be chance" in few["text"]) == (False, True, True)


def test_a_constant_short_answer_is_not_called_better(on_tickets, tmp_path):
    rows = [row | {"category": "none" if at % 3 else str(at)} for at, row in enumerate(tickets.rows(240))]
    tickets.write_csv(tmp_path / "tickets.csv", rows)
    outcome = train(on_tickets, "train.steps=20").outcome
    assert (outcome["metric"], outcome["end"], outcome["verdict"]) == ("exact match", outcome["baseline"], "not-shown")


def test_a_score_of_the_answers_form_alone_can_be_better(on_tickets, tmp_path):
    (tmp_path / "own.py").write_text("def is_brief(answer):\n    return len(answer) < 10\n")
    outcome = train(on_tickets, f"eval.score={tmp_path}/own.py:is_brief", "train.steps=20").outcome
    assert (outcome["verdict"], outcome["interval"][1]) == ("better", 1)


def test_check_refuses_a_score_that_no_row_can_get(config, tmp_path):
    config["data"] = {"train": write_rows(tmp_path / "a.jsonl", [{"text": row["text"]} for row in tickets.rows(20)])}
    overrides = ["data.eval_share=4", "train.keep_best=score", "watchdog.enabled=false"]
    assert "raw text has only a loss" in refusal("bad-config", check_with, config, overrides, Heard())
