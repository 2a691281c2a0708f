"""`surefit eval --tasks` runs lm-evaluation-harness on a run's model and on the model that it started from."""

import gc
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from statistics import fmean
from typing import Any

from surefit.commands.generate import hardware_for
from surefit.core.diagnoses import Diagnosis, describe, nearest
from surefit.core.events import Emit, Note
from surefit.evaluation.results import Result, Totals, on_shared_rows
from surefit.models.out_of_memory import is_out_of_memory
from surefit.models.saved_model import ModelSource, load_saved_model, stored_architecture
from surefit.training.trained_model import TrainedModel

BATCH_SIZE = 8


def run_harness(trained: TrainedModel, tasks: Sequence[str], limit: int | None, emit: Emit) -> Result:
    """Prompts get no chat template, as is the harness's default. A model outside a run has no start to compare with."""
    if not find_spec("lm_eval"):
        raise Diagnosis("cannot-run", "--tasks needs lm-evaluation-harness", help='pip install "surefit[lm-eval]"')
    if stored_architecture(trained.name, trained.weights).scores:
        raise Diagnosis("bad-config", f"{trained.name} is a reward model, and the harness scores language models")
    models: dict[str, ModelSource] = {"run": trained}
    if (config := trained.config) and config.model.init != "random":
        trained.require_same_start()
        models = {
            "base": ModelSource((config.adapter and config.adapter.init_from) or config.model.name, config.model)
        } | models
    scores, rows = dict[str, dict[str, float]](), dict[str, dict[str, Totals]]()
    with redirect_stdout(sys.stderr):
        manager = _task_manager(tasks)
        for side, source in models.items():
            emit(Note(f"running {', '.join(tasks)} on the {'starting' if side == 'base' else 'trained'} model"))
            for name, (value, by_document) in _scores(source, trained, tasks, manager, limit, emit).items():
                scores.setdefault(name, {})[side] = value
                rows.setdefault(name, {})[side] = by_document
            gc.collect()
    changes = {name: on_shared_rows(sides.get("base", {}), sides["run"]) for name, sides in rows.items()}
    return {
        "data": f"lm-evaluation-harness: {', '.join(tasks)}" + f", {limit} documents each" * bool(limit),
        "held_out": False,
        "tasks": list(tasks),
        "scores": scores,
        "intervals": {name: change.interval for name, change in changes.items() if change and change.interval},
        "by_row": {name: sides["run"] for name, sides in rows.items() if sides["run"]},
        "answers": [],
    }


def _task_manager(tasks: Sequence[str]) -> Any:
    from lm_eval.tasks import TaskManager

    names = [task for task in tasks if not task.endswith((".yaml", ".yml"))]
    manager = TaskManager(include_defaults=bool(names))
    if unknown := next((name for name in names if name not in manager.all_tasks), None):
        hint = (
            f"did you mean {match}?"
            if (match := nearest(unknown, manager.all_tasks))
            else "`lm-eval ls tasks` lists them"
        )
        raise Diagnosis("bad-config", f"lm-evaluation-harness has no task {unknown}", help=hint)
    return manager


def _scores(
    source: ModelSource, trained: TrainedModel, tasks: Sequence[str], manager: Any, limit: int | None, emit: Emit
) -> dict[str, tuple[float, Totals]]:
    """Return each metric, with its value for each document if it is a plain mean of those and higher is better."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    hardware = hardware_for(trained)
    loaded = load_saved_model(source.name, source.weights, hardware, hardware.dtype, emit)
    options = {"limit": limit, "bootstrap_iters": 0, "confirm_run_unsafe_code": trained.weights.trust_remote_code}
    try:
        model = HFLM(loaded.network, tokenizer=loaded.tokenizer, batch_size=BATCH_SIZE)
        report = simple_evaluate(model, tasks=list(tasks), task_manager=manager, **options)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        hint = "a task needs its dataset, which the harness downloads; one that runs code needs --trust-remote-code"
        raise Diagnosis("cannot-run", "lm-evaluation-harness failed", saw=describe(error), help=hint) from error
    found = {}
    for task, values in report["results"].items():
        for key, value in values.items():
            metric, comma, variant = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            samples = [each for each in report["samples"].get(task, ()) if each["filter"] == variant]
            own = {str(each["doc_id"]): each.get(metric) for each in samples}
            is_mean = own and all(isinstance(each, int | float) for each in own.values())
            is_mean = is_mean and math.isclose(fmean(own.values()), value) and report["higher_is_better"][task][metric]
            name = f"{task} {metric}" + f" ({variant})" * (variant != "none")
            found[name] = float(value), {key: (float(each), 1.0) for key, each in own.items()} if is_mean else {}
    return found
