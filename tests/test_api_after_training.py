"""`surefit.evaluate`, `generate` and `export`, and callables in a config."""

import shutil

import datasets
import pytest
import tickets

import surefit

import tiny
from running import covering, metrics, refusal, summary

# Under the watchdog, the ranks are other processes than the one that holds the callables.
WHERE = covering([["here"], ["one rank"], ["two ranks"]], lambda where: where == "here")


def placed(config, where):
    return config | {"watchdog": {"enabled": where != "here"}, "parallel": {"processes": 1 + (where == "two ranks")}}


def test_a_run_is_scored_asked_and_exported(router, tmp_path):
    run, rows = shutil.copytree(router, tmp_path / "run"), tickets.rows(20, seed=4)
    texts, labels = [row["text"] for row in rows], [row["category"] for row in rows]
    assert (surefit.generate(run, texts), surefit.generate(run, texts[0])) == (labels, labels[0])
    assert surefit.evaluate(run)["outcome"]["verdict"] == "better"
    dataset = datasets.Dataset.from_list(rows)
    found = surefit.evaluate(run, data=dataset, score=lambda answer, row: len(answer) == len(row["category"]))
    assert found["scores"]["score"]["run"] == 1
    output = surefit.generate(run, input=dataset, output=tmp_path / "out.csv")
    assert [row["prediction"] for row in tickets.read_csv(output)] == labels
    assert tiny.load(surefit.export(run, tmp_path / "model")).config.model_type == "llama"
    refusal("bad-prompt", surefit.generate, run, "a", output=tmp_path / "b.csv")


@pytest.mark.parametrize("where", WHERE)
def test_closures_transform_and_score_and_a_callback_stops_the_run_cleanly(on_tickets, tmp_path, where):
    suffix, scored = " now", []

    def transform(row):
        return {"prompt": row["text"] + suffix, "completion": row["category"]}

    def score(answer, reference, prompt):
        scored.append(prompt)
        return answer == reference

    def stop(event):
        if isinstance(event, surefit.Stepped) and event.step == 3:
            raise surefit.StopTraining

    data = {"train": on_tickets["data"]["train"], "eval_share": 40, "transform": transform}
    config = placed(on_tickets, where) | {"data": data, "eval": {"score": score}}
    config["train"] |= {"steps": 100_000}
    ended = surefit.train(config, stop)
    assert (ended.status, summary(ended.output)["exported_step"], ended.outcome["metric"]) == (
        "done",
        ended.step,
        "score",
    )
    assert 3 <= ended.step == len(metrics(ended.output, "loss")) < 1000 and (where != "here" or ended.step == 3)
    assert len(scored) >= 80 and all(prompt.endswith(suffix) for prompt in scored)
    assert surefit.train(config).step == ended.step
    file = tickets.write_csv(tmp_path / "new.csv", tickets.rows(2))
    written = surefit.generate(
        ended.output, input=file, output=tmp_path / "out.csv", transform=transform, max_new_tokens=2
    )
    assert list(tickets.read_csv(written)[0]) == ["id", "date", "text", "category", "prediction"]


@pytest.mark.parametrize("where", WHERE[:2])
def test_a_callable_that_fails_is_named(on_tickets, where):
    config = placed(on_tickets, where) | {"eval": {"score": lambda answer: int(answer)}}
    assert "ValueError" in refusal("bad-score", surefit.train, config)


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda run: surefit.generate(run, ["a", None]), "prompt 1 should be a text"),
        (lambda run: surefit.evaluate([run, run]), "a run should be a path"),
        (lambda run: surefit.evaluate(run, data=[{"text": "a"}]), "datasets.Dataset"),
        (lambda run: surefit.evaluate(run, limit=-1), "at least 0"),
        (lambda run: surefit.evaluate(run, score=5), "a name or a function"),
    ],
)
def test_a_wrong_argument_is_named(router, call, says):
    with pytest.raises(surefit.Diagnosis, match=says):
        call(router)
