"""From any source to a config that has been examined. A refusal is left in the run's folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from surefit.checkpoint.atomic import kept_name
from surefit.checks.environment import early_faults
from surefit.commands.in_memory_datasets import with_datasets_saved
from surefit.compat import OURS, convert, read, tool_of
from surefit.config import Config, ConfigSource, Draft
from surefit.config.secrets import missing_secrets, remember_secrets_in
from surefit.config.stages import has_stages, is_outer, split
from surefit.core.diagnoses import Diagnosis, combined, describe
from surefit.core.events import Emit, Note
from surefit.core.reporter import Reporter
from surefit.distributed.placement import launched, launched_rank
from surefit.launcher.run_job import check_ahead
from surefit.training.migration import migrate_keys
from surefit.training.result import RunResult
from surefit.training.run_folder import RunFolder
from surefit.training.stages import Pipeline


def read_config(
    source: ConfigSource, overrides: Sequence[str], emit: Emit, to_run: bool = True, stage: str | None = None
) -> Config:
    """Unless it is `to_run`, this machine need not be able to run it."""
    draft, overrides = draft_of(source, overrides, stage, emit, leaves_refusal=False)
    pipeline = pipeline_of(draft, overrides, emit)
    return _examined(pipeline.next_stage() if pipeline else draft, emit, to_run)


def draft_of(
    source: ConfigSource, overrides: Sequence[str], stage: str | None, emit: Emit, leaves_refusal: bool = True
) -> tuple[Draft, Sequence[str]]:
    """In our keys. Where there are stages, they take the overrides that are theirs later, and those are returned."""
    remember_secrets_in({}, overrides)
    file = read(with_datasets_saved(source) if isinstance(source, Mapping) else source)
    remember_secrets_in(file.values)
    if isinstance(source, str | os.PathLike) and Path(source).name == "config.yaml":
        file.values = RunFolder(Path(source).parent).relocated(file.values)
    if tool_of(file) == OURS and not stage:
        whole = file.overridden(list(filter(is_outer, overrides)))
        inner = [each for each in overrides if not is_outer(each)]
        return (whole, inner) if has_stages(whole) else (whole.overridden(inner), [])
    converted = convert(file, overrides, stage)
    with refusal_left(converted.draft, emit) if leaves_refusal else nullcontext():
        converted.announce(_once(emit))
        if converted.faults:
            mistakes = (ledger.draft.examine()[1] for ledger in converted.ledgers.values())
            raise combined([*converted.faults, *filter(None, mistakes)])
    return converted.draft, []


def _once(emit: Emit) -> Emit:
    """For what every one of a launcher's ranks would say alike."""
    return lambda event: None if launched_rank() else emit(event)


def pipeline_of(draft: Draft, overrides: Sequence[str], emit: Emit) -> Pipeline | None:
    if not has_stages(draft):
        return None
    stages = split(draft, overrides)
    return Pipeline(draft.values["output"], stages, _examined, check_ahead, _once(emit))


def _examined(draft: Draft, emit: Emit, to_run: bool = True) -> Config:
    """Raises all that is wrong at once."""
    foreign: list[Diagnosis] = []
    if draft.at(("parallel", "deepspeed_config")) or draft.at(("parallel", "accelerate_config")):
        merged = convert(draft)
        merged.announce(_once(emit))
        draft.values, draft.places, foreign = merged.draft.values, merged.draft.places, merged.faults
    remember_secrets_in(draft.values)
    migrate_keys(draft)
    config, mistakes = draft.examine()
    faults = [*filter(None, [mistakes]), *foreign, *(early_faults(config, draft) if to_run else ())]
    faults += missing_secrets(config, draft) if to_run else ()
    Reporter([] if mistakes else config.checks.warn, emit).fail(*faults)
    if to_run:
        folder = RunFolder(config.output)
        folder.refuse_clashes(config)
        for path in folder.edited():
            kept = kept_name(path).name
            _once(emit)(Note(f"{path} is not as surefit wrote it; if the run writes it again, this one becomes {kept}"))
    return config


@contextmanager
def located(draft: Draft, emit: Emit) -> Iterator[Config]:
    """A diagnosis that ends the block is told where its key was written."""
    with refusal_left(draft, emit):
        config = _examined(draft, emit)
        launched(config.parallel)
    try:
        yield config
    except Diagnosis as diagnosis:
        draft.locate(diagnosis)
        raise


@contextmanager
def refusal_left(draft: Draft, emit: Emit) -> Iterator[None]:
    try:
        yield
    except Diagnosis as diagnosis:
        _leave_refusal(draft.values.get("output"), diagnosis, emit)
        raise


def _leave_refusal(output: object, diagnosis: Diagnosis, emit: Emit) -> None:
    if not output or not isinstance(output, str | os.PathLike) or diagnosis.code == "cannot-write":
        return
    folder = RunFolder(os.fspath(output))
    try:
        with folder.claimed(patience=0.5):  # a launcher's other ranks are leaving the same refusal
            folder.record_failure(RunResult.refusal(diagnosis), emit)
    except Diagnosis as also:
        emit(Note(also.message, warning=True))
    except (OSError, ValueError) as also:  # the output's name may be among the mistakes
        emit(Note(f"the refusal is not written: {describe(also)}", warning=True))
