"""`model.name` and `init` take the folder of a run."""

import json

import pytest
import tickets
import yaml

from surefit.core.diagnoses import Interrupted

from running import Heard, invoked, metrics, prepared, refusal, train, write_rows


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [["adapter=null"], ["adapter.rank=4", "model.quantize=nf4", "data.chat_template=chatml"]]
)
def test_a_run_starts_where_the_one_that_it_names_ended(config, tmp_path, settings):
    config |= {"data": config["data"] | {"eval_share": 4}, "eval": {"answers": 0}}
    first = train(config, *settings).output
    adapter = "adapter.type=lora" if len(settings) > 1 else settings[0]
    second = train(config, f"model.name={first}", adapter, f"output={tmp_path / 'second'}").output
    assert metrics(second, "eval_loss")[0] == pytest.approx(metrics(first, "eval_loss")[-1], rel=1e-4)
    assert train(config, f"model.name={first}", adapter, f"output={second}", "train.steps=4").step == 4


@pytest.mark.slow
def test_init_continues_a_run_on_new_rows_in_the_words_that_it_knows(on_tickets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_tickets["data"] |= {"prompt": "Route {text}", "fields": {"target": "category"}}
    train(on_tickets, "adapter.rank=4", "train.steps=1", "output=runs/tickets")
    result = invoked("init", "runs/tickets", "tickets.csv", "-o", "next.yml")
    assert result.returncode == 0, result.stderr
    written = yaml.safe_load((tmp_path / "next.yml").read_text())
    assert (written["model"]["name"], written["output"]) == ("runs/tickets", "runs/tickets-2")
    assert written["data"]["prompt"] == "Route {text}"
    stored = yaml.safe_load((train("next.yml", "train.epochs=1").output / "config.yaml").read_text())
    assert (stored["adapter"]["rank"], stored["adapter"]["init_from"]) == (4, "runs/tickets/model")


def test_a_run_that_cannot_be_continued_so_says_how_it_can(config, tmp_path):
    first, other = train(config, "adapter.rank=4").output, f"output={tmp_path / 'other'}"
    assert "adapter.type" in refusal("bad-config", train, config, f"model.name={first}", other)
    assert "new folder" in refusal("bad-config", train, config, f"model.name={first}", "adapter.type=lora")
    with pytest.raises(Interrupted):
        train(config, f"output={tmp_path / 'stopped'}", heard=Heard(terminate_at=1))
    assert "surefit export" in refusal("bad-config", train, config, f"model.name={tmp_path / 'stopped'}", other)


def test_a_continued_run_is_not_judged_on_rows_that_its_start_was_trained_on(router, on_tickets, tmp_path):
    tickets.write_csv(tmp_path / "tickets.csv", tickets.rows(60, seed=9) + tickets.rows(240))
    held_before = {each["prompt"] for each in json.loads((router / "eval.json").read_text())["answers"]}
    trained_before = {row["text"] for row in tickets.rows(240)} - held_before
    run = train(on_tickets, f"model.name={router}", "train.steps=2")
    for result in (json.loads((run.output / "eval.json").read_text()), tickets.evaluated(run.output)):
        left_out = tickets.finding(result["outcome"], "seen by the start")["rows"]
        assert 10 < left_out == 40 - len(result["answers"])
        assert not trained_before & {each["prompt"] for each in result["answers"]}


def test_bare_pairs_get_the_same_tokens_when_their_run_is_continued(config, tmp_path):
    """Written as one text, the end of this prompt would merge with the start of its answer."""
    config["data"]["train"] = write_rows(tmp_path / "a.jsonl", [{"prompt": "one lat", "completion": "te"}] * 4)
    models = config["model"]["name"], train(config, "train.steps=1").output / "model"
    first, second = (prepared(config, f"model.name={each}").corpus.first_examples[0] for each in models)
    assert first.labels.tolist() == second.labels.tolist()


def test_a_checkpoint_is_no_model_to_start_from(router, on_tickets):
    assert "surefit export" in refusal("bad-config", train, on_tickets, f"model.name={router}/checkpoints/step-20")
    assert "these steps: 20, 40" in invoked("eval", router / "checkpoints" / "step-7").stderr
