"""Reads a run's rows as they were read when it began: on that day, and by the rules of that format version."""

import re
from datetime import date, timedelta
from typing import Any, ClassVar

from surefit.config import Config, DataConfig, Source
from surefit.events import Emit, Note
from surefit.training.folder import RunFolder
from surefit.training.preparing import Prepared, prepare

DAYS_SEARCHED = 3650


class Format1Data(DataConfig):
    is_format_1: ClassVar[bool] = True


def prepare_as_begun(config: Config, folder: RunFolder, emit: Emit, role: str = "train") -> Prepared:
    if not (definition := folder.definition()):
        return prepare(config, emit, role)
    begun = definition["config"]
    if config.data.date == "auto":
        config = config.with_values(data=config.data.with_values(date=begun["data"].get("date", "auto")))
    if definition.get("data_format", 1) > 1:
        return prepare(config, emit, role)
    emit(Note(f"{folder.path} began in format 1, and keeps the tokens that it had; a new output gets today's defaults"))
    config = _in_format_1(config, begun)
    prepared = prepare(config, emit, role)
    template = prepared.corpus.template()
    if config.data.date != "auto" or not (template and template.prints_date):
        return prepared
    day = _day_shown(template.source, folder)
    return prepare(config.with_values(data=config.data.with_values(date=day)), lambda event: None, role)


def _in_format_1(config: Config, begun: dict[str, Any]) -> Config:
    def migrated(section: DataConfig | Source) -> dict[str, Any]:
        values = dict(section)
        values |= {"overlong": "truncate"} if section.overlong == "auto" else {}
        return values | ({"chat_template": None} if section.chat_template == "none" else {})

    data = Format1Data.model_construct(config.data.model_fields_set, **migrated(config.data))
    lr = begun["optimizer"]["lr"] if config.optimizer.lr == "auto" else config.optimizer.lr
    return config.with_values(data=data, optimizer=config.optimizer.with_values(lr=lr))


def _day_shown(template: str, folder: RunFolder) -> str:
    """Format 1 did not record the day, but the run's events hold examples in which the template printed it."""
    shown = folder.events_file.read_text(encoding="utf-8", errors="replace") if folder.events_file.is_file() else ""
    formats = re.findall(r"""strftime_now\(\s*["'](.+?)["']""", template)
    days = (date.today() - timedelta(ago) for ago in range(-1, DAYS_SEARCHED))
    found = (day for day in days if any(day.strftime(format) in shown for format in formats))
    return next(found, date.fromtimestamp(folder.config_file.stat().st_mtime)).isoformat()
