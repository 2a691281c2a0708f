import json
import shutil

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from surefit.commands.text_metrics import similarity

from surefit.checkpoint.atomic import write_recorded
from surefit.training.run_folder import RunFolder

import tiny
from running import generate, invoked, metrics, train, write_rows


def evaluated(*arguments):
    result = invoked("eval", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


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


def test_rouge_is_the_librarys_on_english_and_sees_other_scripts():
    answer, reference = "The cat_sat, on 2 mats!", "the cat sat on the mat"
    theirs = RougeScorer(["rouge2"]).score(reference, answer)["rouge2"].fmeasure
    assert similarity([answer], [reference])[0]["ROUGE-2"] == pytest.approx(100 * theirs)
    assert similarity(["кошка спит"], ["кошка ест"])[0]["ROUGE-1"] == 50
    scores, signature = similarity(["東京は大きい"], ["東京は大きな"])
    assert (round(scores["ROUGE-1"]), scores["BLEU"] > 50, "tok:char" in signature) == (83, True, True)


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
    found = evaluated(run, "--limit=1", "--max-new-tokens=2")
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
