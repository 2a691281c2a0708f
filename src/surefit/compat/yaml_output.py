"""Writes a converted job as YAML, followed by comments that say what became of each key."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from surefit.compat.convert import Converted
from surefit.compat.merger import Merger
from surefit.config import Config
from surefit.config.data import compact_sources
from surefit.config.errors import NOT_GIVEN
from surefit.core.diagnoses import Diagnosis, combined
from surefit.distributed.engines.specs import layout_faults

# A DeepSpeed or accelerate file leaves these keys to the config that it is used with.
REQUIRED = (("model", "name"), ("data", "train"), ("output",))
SEPARATORS = {"translated": " to ", "overruled": " ", "not needed": ": ", "unsupported": ": ", "default": ": "}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Quote text that has line breaks or trailing spaces, so that they stay visible."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if re.search(r"\n|\s$", data) else None)

    def represent_list(self, data: Iterable[Any]) -> yaml.SequenceNode:
        """Keep a list of names or numbers on one line."""
        return self.represent_sequence("tag:yaml.org,2002:seq", data, not any(isinstance(each, dict) for each in data))


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def as_yaml(converted: Converted, is_fragment: bool) -> str:
    """Raise every fault that would keep the job from starting on any machine."""
    faults, stages = converted.faults, {}
    for name, merger in converted.mergers.items():
        config, mistakes = _examined(merger, is_fragment)
        stages[name] = _tidied(config)
        faults += mistakes
    if faults:
        raise combined(faults)
    if "" in stages:
        values = stages[""]
    else:
        values = {"output": converted.draft.values["output"], "stages": stages}
        for stage in stages.values():
            del stage["output"]
    body = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000) if values else "{}\n"
    comments = [f"# {' '.join(text.splitlines())}".rstrip() for text in (*converted.derivations, *_outcomes(converted))]
    return "\n".join([body, *comments, ""]) if comments else body


def _examined(merger: Merger, is_fragment: bool) -> tuple[Config, list[Diagnosis]]:
    draft = merger.draft.overridden([])
    for key in REQUIRED if is_fragment else ():
        if draft.at(key) is None:
            draft.put(key, NOT_GIVEN, draft.name)
    config, mistakes = draft.examine()
    return config, [mistakes] if mistakes else list(layout_faults(config))


def _tidied(config: Config) -> dict[str, Any]:
    values = config.as_given()
    for role in ("train", "eval"):
        values["data"][role] = compact_sources(values["data"].get(role)) or NOT_GIVEN
    for name, section in values.items():
        if isinstance(section, dict):
            values[name] = {key: value for key, value in section.items() if value != NOT_GIVEN}
    return {name: section for name, section in values.items() if section not in ({}, NOT_GIVEN)}


def _outcomes(converted: Converted) -> list[str]:
    by_file: dict[str, list[tuple[int, str]]] = {}
    for setting, status, detail in converted.outcomes:
        line = int(found[1]) if (found := re.search(r" line (\d+)$", setting.place)) else 0
        if status != "default":
            text = f"line {line}: " * bool(line) + f"{setting.name}: {status}{SEPARATORS[status]}{detail}"
            by_file.setdefault(setting.file, []).append((line, f"  {text}"))
        elif detail:
            by_file.setdefault("Defaults", []).append((0, f"  {setting.name} is {detail}, {setting.place}"))
    return [text for file, lines in by_file.items() for text in ("", file, *(text for _, text in sorted(lines)))]
