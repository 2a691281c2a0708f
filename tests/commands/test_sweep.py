import json

import pytest
import yaml
from lxml import html

from surefit.commands.sweep import sweep
from surefit.commands.sweep_grid import grid_of
from surefit.core.events import Stepped

from running import Heard, invoked, metrics, refusal, summary, weights

RATES = "optimizer.lr=[1e-2,8e-3,1e-5]"


def test_a_grid_has_every_combination_under_a_name_of_its_own():
    grid = grid_of(
        ["a.lr=[1e-4, 3e-4]", "a.name=[x/m, y/m]", "a.betas=[0.9,0.99]", "b=1"], lambda text: "betas" in text
    )
    assert grid.shared == ["a.betas=[0.9,0.99]", "b=1"]
    assert list(grid.runs.items())[1] == ("lr-1e-4_name-2-m", ["a.lr=1e-4", "a.name=y/m"])
    assert len(grid.runs) == 4


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_ranks_its_runs(on_tickets, router, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFIT_CACHE", str(cache := tmp_path / "cache"))
    steps = []

    def interrupt(event):
        steps.extend([event] * isinstance(event, Stepped))
        if len(steps) == 25:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(on_tickets, [RATES], True, interrupt)
    prepared = {path.name for path in cache.rglob("*")}
    result, folder = sweep(on_tickets, [RATES], True, heard := Heard()), tmp_path / "run-sweep"
    assert heard.steps.count(1) == 2  # The first run had reached its comparison, and went on from there.
    assert {path.name for path in cache.rglob("*")} == prepared
    assert [(each.name, each.is_noise) for each in result.ranking.ranks] == [("lr-1e-2", True), ("lr-8e-3", True)]
    assert (summary(folder / "lr-1e-5")["step"], list(result.unfinished)) == (16, ["lr-1e-5"])
    assert metrics(folder / "lr-1e-2", "loss") == metrics(router, "loss")  # The pause has changed nothing.
    assert all((tensor == weights(router)[name]).all() for name, tensor in weights(folder / "lr-1e-2").items())
    page = html.parse(result.report)
    assert "within noise" in page.xpath("string(//*[@id='ranking'])") and "stopped early" in page.xpath(
        "string(//*[@id='verdicts'])"
    )
    assert sweep(on_tickets, [RATES], True, heard := Heard()) == result and heard.steps == []
    assert len(sweep(on_tickets, [RATES], False, Heard()).ranking.ranks) == 3


def test_a_run_that_fails_leaves_the_others_to_be_ranked(on_tickets, tmp_path):
    (tmp_path / "run.yml").write_text(yaml.safe_dump(on_tickets))
    result = invoked(
        "sweep",
        tmp_path / "run.yml",
        "adapter.targets=[[q_proj],[v_proj],[nothing]]",
        "train.steps=2",
        "eval.answers=4",
        "--finish-all",
    )
    assert result.returncode == 0, result.stderr
    assert "targets-nothing failed with" in result.stdout and "within noise of the best" in result.stdout
    assert json.loads((tmp_path / "run-sweep/targets-v_proj/model/adapter_config.json").read_text())["target_modules"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["optimizer.lr=1e-3"], "this sweep has 1 run"),
        (["optimizer.lr=[1e-3,fast]"], "optimizer.lr"),
        (["optimiser.lr=[1e-3,1e-4]"], "optimizer"),
        (["optimizer.lr=[1e-3,"], "cannot read the list"),
        (["optimizer.lr=[1e-3,1e-3]"], "twice"),
        ([RATES, "data.eval_share=null"], "held-out rows"),
    ],
)
def test_a_mistake_is_refused_before_any_run_trains(on_tickets, tmp_path, arguments, says):
    assert says in refusal("bad-config", sweep, on_tickets, arguments, True, Heard())
    assert [path.name for path in tmp_path.iterdir()] == ["tickets.csv"]
