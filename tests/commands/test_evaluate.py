import json
import shutil
from pathlib import Path

import pytest
import sacrebleu
import tickets
from tickets import evaluated

from surefit.checkpoint.atomic import write_recorded
from surefit.training.run_folder import RunFolder

import tiny
from running import generate, invoked, metrics, summary, train, write_rows


def test_scores_are_the_runs_own_losses_and_the_libraries_own(taught, tmp_path):
    run = shutil.copytree(taught, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    found = evaluated(run, "--max-new-tokens=24")
    scores, references = found["scores"], list(tiny.ANSWERS.values())
    assert [scores["loss"]["base"], scores["loss"]["run"]] == pytest.approx(metrics(run, "eval_loss"), rel=1e-4)
    assert [each["reference"] for each in found["answers"]] == references
    answers = [each["run"] for each in found["answers"]]
    assert answers == [generate(run, question) for question in tiny.ANSWERS]
    assert scores["exact match"] == {"base": 0, "run": 75}
    assert scores["BLEU"]["run"] == pytest.approx(sacrebleu.corpus_bleu(answers, [references]).score)
    assert json.loads((run / "eval.json").read_text()) == found
    other = write_rows(tmp_path / "other.jsonl", [{"Instruction": "Greet.", "response": references[0]}])
    assert "exact match 0.0000 100.0000" in " ".join(invoked("eval", run, "--data", other).stdout.split())


def test_labels_get_their_own_scores_and_the_verdict_of_the_run(router, tmp_path):
    run = shutil.copytree(router, tmp_path / "run")
    found, recorded = evaluated(run), summary(router)["outcome"]
    assert list(found["scores"]) == ["loss", "accuracy", "macro F1", "stop token rate"]
    assert [found["outcome"][key] for key in ("verdict", "start", "end", "interval")] == [
        recorded[key] for key in ("verdict", "start", "end", "interval")
    ]
    text = " ".join(invoked("eval", run).stdout.split())
    assert "billing 15 15 100.0 100.0 100.0" in text and "right \\ predicted billing shipping" in text
    assert "verdict: better than the start" in text


def test_a_few_other_rows_are_scored_as_the_runs_own_were(router, tmp_path):
    rows = [row | {"category": "billing"} for row in tickets.rows(5, seed=3)]
    found = evaluated(shutil.copytree(router, tmp_path / "run"), "--data", tickets.write_csv(tmp_path / "a.csv", rows))
    right = sum(row["category"] == "billing" for row in tickets.rows(5, seed=3))
    assert (found["task"], found["scores"]["accuracy"]["run"]) == ("labels", 20 * right)
    assert [each["prompt"] for each in found["answers"]] == [row["text"] for row in rows]


@pytest.mark.slow
def test_runs_are_compared_row_by_row(router, on_tickets, tmp_path):
    good, poor = shutil.copytree(router, tmp_path / "good"), train(on_tickets, "train.steps=4").output
    ranking = evaluated(poor, good, good / "checkpoints" / "step-20")["ranking"]
    assert (ranking["metric"], ranking["shared_rows"]) == ("accuracy", 40)
    assert [(Path(each["run"]).name, each["within_noise"]) for each in ranking["runs"]] == [
        ("good", True),
        ("step-20", True),
        ("run", False),
    ]
    assert "worse than the best" in invoked("eval", poor, good).stdout


@pytest.mark.slow
def test_a_score_function_of_a_run_is_called_only_on_trust(on_tickets, tmp_path):
    (tmp_path / "own.py").write_text("def length(answer):\n    return len(answer)\n")
    run = train(on_tickets, f"eval.score={tmp_path}/own.py:length", "train.steps=2", "eval.answers=4").output
    assert "--trust-remote-code" in invoked("eval", run).stderr
    for option in ("--trust-remote-code", f"--score={tmp_path}/own.py:length"):
        result = invoked("eval", run, option, "--json")
        assert result.returncode == 0, result.stderr
        assert all(each["scores"]["run"] == len(each["run"]) for each in json.loads(result.stdout)["answers"])
    assert "accuracy" in evaluated(run, "--score=labels")["scores"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("t5", []),
        ("gpt2", ["adapter.type=prompt"]),
        ("llama", ["adapter={}", "model.quantize=nf4", "data.chat_template=chatml"]),
    ],
)
def test_the_loss_is_the_runs_by_any_method(config, model, kind, overrides):
    run = train(config, f"model.name={model(kind)}", "data.eval_share=4", *overrides).output
    found, (before, after) = evaluated(run, "--limit=2", "--max-new-tokens=4"), metrics(run, "eval_loss")
    assert (found["scores"]["loss"]["run"], len(found["answers"])) == (pytest.approx(after, rel=1e-3), 2)
    assert kind == "gpt2" or found["scores"]["loss"]["base"] == pytest.approx(before, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "reward", "grpo"])
def test_another_objective_shows_its_own_scores(on_pairs, on_prompts, objective):
    run = train(on_prompts if objective == "grpo" else on_pairs, f"objective.type={objective}", "train.steps=1").output
    found, name = evaluated(run, "--limit=2"), "reward" if objective == "grpo" else "accuracy"
    assert list(found["scores"][f"{objective} {name}"].values()) == metrics(run, f"eval_{name}")
    assert (len(found["answers"]), "BLEU" in found["scores"]) == (0 if objective == "reward" else 2, objective == "dpo")


def test_a_run_with_nothing_held_out_says_so(config):
    result = invoked("eval", train(config, "train.steps=1").output)
    assert (result.returncode, "--data" in result.stderr) == (2, True)


def test_a_score_saved_under_its_old_name_shows_under_the_new_one(taught, tmp_path):
    run = shutil.copytree(taught, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    found = json.loads((run / "eval.json").read_text())
    del found["scores"]["stop token rate"]
    found["scores"]["answers that end"] = {"base": 12.5, "run": 87.5}
    write_recorded(RunFolder(run).files, run / "eval.json", json.dumps(found))
    assert invoked("report", run).returncode == invoked("export", run, tmp_path / "out").returncode == 0
    report, card = (run / "report.html").read_text(), (tmp_path / "out" / "README.md").read_text()
    assert "<td>stop token rate</td><td>12.5</td><td>87.5</td>" in report
    assert "| `stop token rate` | 12.5 | 87.5 |" in card
    assert "answers that end" not in report + card


def test_an_override_outside_data_is_refused_by_name(taught):
    result = invoked("eval", taught, "train.steps=3")
    assert (result.returncode, "only data.* overrides, and was given train.steps=3" in result.stderr) == (2, True)


def test_trying_other_options_leaves_the_runs_verdict(router, tmp_path):
    run = RunFolder(shutil.copytree(router, tmp_path / "run"))
    assert evaluated(run.path, "--max-new-tokens=1")["outcome"]["end"] == 0
    assert (run.outcome(), run.scores()["scores"]["accuracy"]["run"]) == (summary(router)["outcome"], 100)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_another_objective_keeps_its_verdict_and_reads_its_own_rows(on_pairs, on_prompts, objective, tmp_path):
    config = on_pairs if objective == "dpo" else on_prompts
    run = train(config, "train.steps=1")
    (tmp_path / "own.py").write_text("def length(answer):\n    return len(answer)\n")
    assert evaluated(run.output, f"--score={tmp_path}/own.py:length")["outcome"]["metric"] == "score"
    assert evaluated(run.output)["outcome"] == run.outcome
    found = evaluated(run.output, "--data", config["data"]["eval"], "--limit=2")
    assert (len(found["answers"]), found["outcome"]) == (2, None)
