"""`surefit eval --tasks`, with the real harness on a task whose rows are a local file."""

import json
import os
import shutil

import pytest
import tickets
import yaml

from running import command, invoked, write_rows


@pytest.mark.slow
@pytest.mark.skipif("LM_EVAL" not in os.environ, reason="lm-evaluation-harness is not in $LM_EVAL")
def test_a_task_scores_the_start_and_the_run(router, tmp_path):
    rows = [row | {"label": list(tickets.WORDS).index(row["category"])} for row in tickets.rows(30, seed=2)]
    task = {"task": "routing", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": write_rows(tmp_path / "rows.jsonl", rows)}}}
    task |= {
        "doc_to_text": "text",
        "doc_to_target": "label",
        "doc_to_choice": list(tickets.WORDS),
        "target_delimiter": "",
    }
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(task | {"metric_list": [{"metric": "acc"}]}))
    run = shutil.copytree(router, tmp_path / "run")
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.environ["LM_EVAL"]]))
    result = command("eval", run, "--tasks", tmp_path / "task.yaml", "--json", env=os.environ | {"PYTHONPATH": paths})
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["scores"]["routing acc"]["base"] < 0.6 < 0.9 < found["scores"]["routing acc"]["run"]
    assert found["intervals"]["routing acc"][0] > 0
    assert (run / "eval.json").read_bytes() == (router / "eval.json").read_bytes()
    assert "routing acc" in (invoked("report", run) and (run / "report.html").read_text())


def test_options_that_a_task_would_ignore_are_refused(router):
    assert "--limit alone" in invoked("eval", router, "--tasks=hellaswag", "--score=json").stderr
