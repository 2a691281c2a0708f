"""Reads a run's rows as they were read when it began: on that day, and by the rules of that format version."""

import os
import re
from datetime import date, timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from surefit.config import Config, DataConfig, Draft
from surefit.core.events import Emit, Note
from surefit.training.run_folder import RunFolder

if TYPE_CHECKING:
    from surefit.training.resolve_data import Prepared

DAYS_SEARCHED = 3650


class Format1Data(DataConfig):
    is_format_1: ClassVar[bool] = True


def migrate_keys(draft: Draft) -> None:
    """Format 1 passed over keys that are refused today, and gave SGD another rate. A run of it goes on so."""
    output = draft.values.get("output")
    is_folder = isinstance(output, str | os.PathLike) and os.path.isdir(os.path.expanduser(output))  # noqa: PTH111, PTH112
    definition = RunFolder(draft.values["output"]).definition() if is_folder else {}
    if not definition or definition.get("data_format", 1) > 1:
        return
    begun = definition["config"]
    if draft.at(("optimizer", "lr")) in (None, "auto"):
        draft.put(("optimizer", "lr"), begun["optimizer"]["lr"], "the run's checkpoint")
    stage = "parallel", "zero_stage"
    is_stage_idle = draft.at(stage) == 3 and begun["parallel"]["engine"] != "deepspeed"
    for key in [*draft.idle_keys(), *[stage] * is_stage_idle]:
        if draft.at(key) is not None and not draft.place(key).startswith("the override"):
            draft.remove(key)


def prepare_as_begun(config: Config, folder: RunFolder, emit: Emit, role: str = "train") -> "Prepared":
    from surefit.training.resolve_data import prepare

    if not (definition := folder.definition()):
        return prepare(config, emit, role)
    begun = definition["config"]
    if config.data.date == "auto":
        config = config.with_values(data=config.data.with_values(date=begun["data"].get("date", "auto")))
    if definition.get("data_format", 1) > 1:
        return prepare(config, emit, role)
    emit(Note(f"{folder.path} began in format 1, and keeps the tokens that it had; a new output gets today's defaults"))
    config = config.with_values(data=_in_format_1(config.data))
    prepared = prepare(config, emit, role)
    template = prepared.corpus.template()
    if config.data.date != "auto" or not (template and template.prints_date):
        return prepared
    day = _day_shown(template.source, folder)
    return prepare(config.with_values(data=config.data.with_values(date=day)), lambda event: None, role)


def _in_format_1(data: DataConfig) -> Format1Data:
    values: dict[str, Any] = dict(data)
    values |= {"overlong": "truncate"} if data.overlong == "auto" else {}
    values |= {"chat_template": None} if data.chat_template == "none" else {}
    return Format1Data.model_construct(data.model_fields_set, **values)


def _day_shown(template: str, folder: RunFolder) -> str:
    """Format 1 did not record the day, but the run's events hold examples in which the template printed it."""
    shown = folder.events_file.read_text(encoding="utf-8", errors="replace") if folder.events_file.is_file() else ""
    formats = re.findall(r"""strftime_now\(\s*["'](.+?)["']""", template)
    days = (date.today() - timedelta(ago) for ago in range(-1, DAYS_SEARCHED))
    found = (day for day in days if any(day.strftime(format) in shown for format in formats))
    return next(found, date.fromtimestamp(folder.config_file.stat().st_mtime)).isoformat()
