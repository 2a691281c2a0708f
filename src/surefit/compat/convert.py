"""Recognizes which tool a config is for, and converts it to ours."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from surefit.compat import accelerate, axolotl, deepspeed
from surefit.compat.chatllama import keys as chatllama_keys
from surefit.compat.chatllama import stages as chatllama
from surefit.compat.key_rules import Rules
from surefit.compat.merger import IS_OFF, REPEATED, Merger, Outcome
from surefit.compat.referenced_files import merge
from surefit.config import Config, ConfigSource, Draft
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note

OURS = "surefit"
TOOLS: dict[str, Rules] = {
    "ChatLLaMA": chatllama_keys.KEYS,
    "accelerate": accelerate.KEYS,
    "DeepSpeed": deepspeed.KEYS,
    "axolotl": axolotl.KEYS,
}


def tool_of(file: Draft) -> str:
    """Return the tool that knows the most of the file's keys."""
    values = file.values
    if "base_model" in values and values.keys() & {"datasets", "pretraining_dataset"}:
        return "axolotl"  # axolotl ignores any other keys, including ones that look like ours.
    if "stages" in values or any(isinstance(values.get(key), dict) for key in ("model", "data")):
        return OURS
    if "base_model" in values:
        return "axolotl"
    known = {OURS: set(Config.model_fields)}
    known |= {tool: {name.partition(".")[0] for name in rules} for tool, rules in TOOLS.items()}
    return max(known, key=lambda tool: len(known[tool] & values.keys()))


def read(source: ConfigSource) -> Draft:
    """Read any tool's config. A repeated key is refused in ours; in another tool's file the last one wins."""
    file = Draft.read(source, last_wins=True)
    if tool_of(file) == OURS:
        file.refuse_repeats()
    return file


@dataclass(frozen=True)
class Converted:
    draft: Draft
    mergers: dict[str, Merger]  # These are keyed by stage name, which is "" for a job of one stage.

    @property
    def faults(self) -> list[Diagnosis]:
        return list({str(fault): fault for merger in self.mergers.values() for fault in merger.faults}.values())

    @property
    def outcomes(self) -> list[Outcome]:
        """A key that several stages read gets the most informative of its outcomes."""
        order = ["not needed", "overruled", "default", "unsupported", "translated"]
        best: dict[tuple[str, str], Outcome] = {}

        def weight(outcome: Outcome) -> int:
            return -1 if outcome.detail == chatllama.READ_BY_OTHER_STAGE else order.index(outcome.status)

        for merger in self.mergers.values():
            for key, outcome in merger.outcomes.items():
                best[key] = max(best.get(key, outcome), outcome, key=weight)
        return list(best.values())

    @property
    def notes(self) -> list[Note]:
        return [Note(_label(name) + n.text, n.warning) for name, each in self.mergers.items() for n in each.notes]

    @property
    def derivations(self) -> list[str]:
        return [_label(name) + text for name, each in self.mergers.items() for text in each.derivations]

    def announce(self, emit: Emit) -> None:
        unneeded: dict[tuple[str, str], list[str]] = {}
        for setting, status, reason in self.outcomes:
            if status == "not needed" and reason != IS_OFF:
                unneeded.setdefault((setting.file, reason), []).append(setting.name)
            elif status == "overruled" and reason.endswith(REPEATED):
                emit(Note(f"{setting.place}: {setting.name} is overruled {reason}"))
        for (file, reason), names in unneeded.items():
            emit(Note(f"{file}: not needed, since {reason}: {', '.join(names)}"))
        for note in [*map(Note, self.derivations), *self.notes]:
            emit(note)


def _label(stage: str) -> str:
    return f"stage {stage}: " if stage else ""


def convert(
    file: Draft, overrides: Sequence[str] = (), stage: str | None = None, allow_missing_files: bool = False
) -> Converted:
    """An override may name one of our keys or one of the file's own. `stage` is ChatLLaMA's --type."""
    tool = tool_of(file)
    if stage and tool != "ChatLLaMA":
        message = f"--type is for ChatLLaMA's config, and {file.name} is {tool}'s"
        raise Diagnosis("bad-config", message, help="leave it out")
    theirs = [each for each in overrides if tool != OURS and not _is_ours(each)]
    ours = [each for each in overrides if each not in theirs]
    if tool == "axolotl":  # axolotl has a key named `adapter` too, so adapter=null applies to both.
        theirs += [each for each in ours if re.fullmatch(r"\s*adapter\s*=\s*(null|~)?\s*", each)]
    changed = file.overridden(theirs)
    if tool == "ChatLLaMA":
        return _chatllama(file, changed, ours, (stage or "all").lower(), allow_missing_files)
    merger = Merger(file if tool == OURS else Draft({}, file.name))
    if tool == "axolotl":
        axolotl.translate(changed, merger, ours)
    else:
        merger.override(ours)
    if tool in ("DeepSpeed", "accelerate"):
        (deepspeed.translate if tool == "DeepSpeed" else accelerate.translate)(changed, merger)
    merge(merger, allow_missing_files)
    return Converted(merger.draft, {"": merger})


def _chatllama(file: Draft, changed: Draft, ours: list[str], stage: str, allow_missing_files: bool) -> Converted:
    if stage not in ("all", *chatllama.STAGES):
        raise Diagnosis("bad-config", f"--type is {stage.upper()}", help="use ACTOR, REWARD, RL or ALL")
    chosen = chatllama.STAGES if stage == "all" else (stage,)
    critic, reward = (("critic_config", "model"), ("reward_config", "model"))
    were_the_same = changed.at(critic) == file.at(critic) == file.at(reward)  # An override may change the reward's.
    same_scorers = were_the_same or changed.at(critic) in (None, changed.at(reward))
    job = chatllama.Job(changed, ours, chosen, same_scorers)
    mergers = {name: job.stage(name, allow_missing_files) for name in chosen}
    if len(mergers) == 1:
        return Converted(mergers[stage].draft, {"": mergers[stage]})
    return Converted(chatllama.joined(mergers, job.output), mergers)


def _is_ours(override: str) -> bool:
    """Say whether an override names a key of ours. `adapter` and `optimizer` are ours only as sections."""
    key, _, value = (part.strip() for part in override.partition("="))
    if key in ("adapter", "optimizer") and not value.startswith("{") and value.lower() not in ("", "null", "~"):
        return False
    section, sections = key.partition(".")[0], [*Config.model_fields, "stages"]
    is_theirs = any(name.partition(".")[0] == section for rules in TOOLS.values() for name in rules)
    is_mistyped = "." in key and not is_theirs and difflib.get_close_matches(section, sections, cutoff=0.75)
    return bool(section in sections or is_mistyped) and not key.startswith(("optimizer.params", "optimizer.type"))
