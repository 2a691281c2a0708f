"""The functions that `surefit` exports."""

import os
from collections.abc import Sequence

from surefit.config import ConfigSource, Draft
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note
from surefit.events.terminal import Terminal
from surefit.training.folder import RunFolder
from surefit.training.interrupts import Interrupts
from surefit.training.summary import Summary


def train(config: ConfigSource) -> Summary:
    """Trains the model that a config describes, or resumes its run, and exports it.

    `config` is the path of a YAML file, a dict, or a `Config`. A run that cannot start or go on raises a
    `Diagnosis`. After Ctrl-C or SIGTERM the run is saved and `KeyboardInterrupt` is raised.
    """
    with Terminal() as terminal:
        return train_with(config, (), terminal)


def train_with(source: ConfigSource, overrides: Sequence[str], emit: Emit) -> Summary:
    draft = Draft.read(source, overrides)
    try:
        _refuse_launchers()
        config = draft.validate()
    except Diagnosis as diagnosis:
        _leave_refusal(draft.values.get("output"), diagnosis, emit)
        raise
    folder, interrupts = RunFolder(config.output), Interrupts(emit)
    with folder.claimed(), interrupts.handled():
        with interrupts.deferred():  # an import that is cut short fails in odd ways
            from surefit.training.run import Run  # torch: only once the config is known to be sound

        return Run(config, folder, interrupts, emit).to_verdict()


def _leave_refusal(output: object, diagnosis: Diagnosis, emit: Emit) -> None:
    if not output or not isinstance(output, str | os.PathLike):
        return
    folder = RunFolder(os.fspath(output))
    try:
        with folder.claimed():
            folder.conclude_unstarted("refused", diagnosis)
    except Diagnosis as also:
        emit(Note(also.message, warning=True))


def _refuse_launchers() -> None:
    for variable in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"):
        if os.environ.get(variable, "1") not in ("", "1"):
            message = "surefit trains in one process, and each of these would train a copy of its own"
            saw = f"{variable}={os.environ[variable]}"
            raise Diagnosis("several-processes", message, saw=saw, help="start it once, without a launcher")
