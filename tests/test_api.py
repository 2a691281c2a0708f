import shutil

import datasets
import nbclient
import nbformat
import pytest

import surefit

import tiny
from running import assert_same_run, invoked, metrics, refusal, summary, train


@pytest.mark.slow
def test_a_dataset_trains_as_its_file_does(config, tmp_path):
    rows = datasets.Dataset.from_list(tiny.orders())
    expected = train(config, f"data.eval={tiny.ORDERS}", f"output={tmp_path / 'file'}").output
    config["data"] = {"train": [{"path": rows.with_format("numpy")}], "eval": rows}
    assert_same_run(train(config).output, expected)
    refusal("run-changed", train, config | {"data": {"train": rows.select(range(9))}})
    others = {"splits: train": datasets.DatasetDict(train=rows), "stream": rows.to_iterable_dataset()}
    for cause, other in (others | {"from_pandas": rows.to_pandas()}).items():
        assert cause in refusal("bad-config", train, config | {"data": {"train": other}})
    binary = datasets.Dataset.from_list([{"prompt": "a", "completion": b"b"}])
    assert "should be text" in refusal("bad-row", train, config | {"data": {"train": binary}})


@pytest.mark.slow
def test_a_run_from_a_dataset_needs_no_cache_to_resume_or_be_scored(config, tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFIT_CACHE", str(tmp_path / "cache"))
    config["data"] = {"train": datasets.Dataset.from_list(tiny.orders()), "eval_share": 4}
    config["optimizer"]["schedule"] = "constant"
    unbroken, run = train(config, f"output={tmp_path / 'unbroken'}").output, train(config, "train.steps=2").output
    shutil.rmtree(tmp_path / "cache")
    train(run / "config.yaml", "train.steps=3")
    assert metrics(run, "loss") == metrics(unbroken, "loss")
    assert invoked("eval", run, "--max-new-tokens=2").returncode == 0
    assert "no data file" in refusal("data-not-found", train, config | {"data": {"train": str(run)}}, f"output={run}2")


@pytest.mark.slow
@pytest.mark.parametrize("watched", [False, True])
def test_a_callback_that_raises_saves_the_run_and_is_raised(config, watched):
    def stop(event):
        if isinstance(event, surefit.Stepped) and event.step == 2:
            raise ZeroDivisionError

    config["train"]["steps"], config["watchdog"], heard = 100_000, {"enabled": watched}, []
    with pytest.raises(ZeroDivisionError):
        surefit.train(config, callbacks=[heard.append, stop])
    assert {type(event) for event in heard} == {surefit.Note, surefit.Started, surefit.Stepped}
    step = summary(config["output"])["step"]
    assert train(config, f"train.steps={step + 1}").step == step + 1 == len(metrics(config["output"], "loss"))


@pytest.mark.slow
def test_a_notebook_trains_hears_and_catches(config, tmp_path):
    cells = [
        f"import datasets, surefit\nconfig = {config!r}\nheard = []",
        f"config['data']['train'] = datasets.Dataset.from_list({tiny.orders()!r})\n"
        "surefit.train(config, callbacks=heard.append).step",
        "[event.metrics['loss'] for event in heard if isinstance(event, surefit.Stepped)]",
        "surefit.train(config | {'optimizer': {'lr': -1}})",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=200, allow_errors=True).execute(cwd=tmp_path)
    _, trained, heard, refused = (cell.outputs for cell in notebook.cells)
    assert trained[-1].data["text/plain"] == "3", trained
    assert "step 3/3  loss" in "".join(each.text for each in trained[:-1])
    assert heard[-1].data["text/plain"] == repr(metrics(config["output"], "loss"))
    assert (refused[-1].ename, refused[-1].evalue.startswith("error[bad-config]")) == ("Diagnosis", True)
