"""A converted job as YAML, with what became of each key in comments below it."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from surefit.compat.convert import Converted
from surefit.compat.merged_settings import Ledger
from surefit.config import Config
from surefit.config.data import in_short
from surefit.config.errors import STAND_IN
from surefit.core.diagnoses import Diagnosis, combined
from surefit.distributed.engines.specs import layout_faults

# What a DeepSpeed or accelerate file leaves to the config that it is used with.
REQUIRED = (("model", "name"), ("data", "train"), ("output",))
JOINTS = {"translated": " to ", "overruled": " ", "not needed": ": ", "unsupported": ": ", "default": ": "}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """A prompt's line breaks and trailing spaces stay visible."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if re.search(r"\n|\s$", data) else None)

    def represent_list(self, data: Iterable[Any]) -> yaml.SequenceNode:
        """A list of names or numbers stays on one line."""
        return self.represent_sequence("tag:yaml.org,2002:seq", data, not any(isinstance(each, dict) for each in data))


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def as_yaml(converted: Converted, is_fragment: bool) -> str:
    """Raises all that would keep the job from starting on any machine."""
    faults, stages = converted.faults, {}
    for name, ledger in converted.ledgers.items():
        config, own = _examined(ledger, is_fragment)
        stages[name] = _tidied(config)
        faults += own
    if faults:
        raise combined(faults)
    if "" in stages:
        values = stages[""]
    else:
        values = {"output": converted.draft.values["output"], "stages": stages}
        for stage in stages.values():
            del stage["output"]
    body = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000) if values else "{}\n"
    comments = [*converted.worked_out, *_fates(converted)]
    return (
        body + "\n" * bool(comments) + "".join(f"# {' '.join(text.splitlines())}".rstrip() + "\n" for text in comments)
    )


def _examined(ledger: Ledger, is_fragment: bool) -> tuple[Config, list[Diagnosis]]:
    draft = ledger.draft.overridden([])
    for key in REQUIRED if is_fragment else ():
        if draft.at(key) is None:
            draft.put(key, STAND_IN, draft.name)
    config, mistakes = draft.examine()
    return config, [mistakes] if mistakes else list(layout_faults(config))


def _tidied(config: Config) -> dict[str, Any]:
    values = config.as_given()
    for role in ("train", "eval"):
        values["data"][role] = in_short(values["data"].get(role)) or STAND_IN
    for name, section in values.items():
        if isinstance(section, dict):
            values[name] = {key: value for key, value in section.items() if value != STAND_IN}
    return {name: section for name, section in values.items() if section not in ({}, STAND_IN)}


def _fates(converted: Converted) -> list[str]:
    by_file: dict[str, list[tuple[int, str]]] = {}
    for claim, fate, detail in converted.outcomes:
        line = re.search(r" line (\d+)$", claim.place)
        if fate != "default":
            place = f"line {line[1]}: " if line else ""
            by_file.setdefault(claim.file, []).append(
                (int(line[1]) if line else 0, f"  {place}{claim.name}: {fate}{JOINTS[fate]}{detail}")
            )
        elif detail:
            by_file.setdefault("Not written", []).append((0, f"  {claim.name} is {detail}, {claim.place}"))
    return [text for file, lines in by_file.items() for text in ("", file, *(text for _, text in sorted(lines)))]
