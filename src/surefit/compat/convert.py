"""Recognises whose file a config is, and turns it into ours."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from surefit.compat import accelerate, axolotl, deepspeed
from surefit.compat.chatllama import keys as chatllama_keys
from surefit.compat.chatllama import stages as chatllama
from surefit.compat.key_rules import Table
from surefit.compat.merged_settings import AGAIN, NOTHING, Ledger, Outcome
from surefit.compat.referenced_files import merge
from surefit.config import Config, ConfigSource, Draft
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note

OURS = "surefit"
TOOLS: dict[str, Table] = {
    "ChatLLaMA": chatllama_keys.KEYS,
    "accelerate": accelerate.KEYS,
    "DeepSpeed": deepspeed.KEYS,
    "axolotl": axolotl.KEYS,
}


def tool_of(file: Draft) -> str:
    """The one that knows most of its keys."""
    values = file.values
    if "base_model" in values and values.keys() & {"datasets", "pretraining_dataset"}:
        return "axolotl"  # whatever else it holds, which axolotl ignores
    if "stages" in values or any(isinstance(values.get(key), dict) for key in ("model", "data")):
        return OURS
    if "base_model" in values:
        return "axolotl"
    known = {OURS: set(Config.model_fields)}
    known |= {tool: {name.partition(".")[0] for name in table} for tool, table in TOOLS.items()}
    return max(known, key=lambda tool: len(known[tool] & values.keys()))


def read(source: ConfigSource) -> Draft:
    """Read anyone's config. Of two equal keys the last wins in another tool's file, and ours is refused."""
    file = Draft.read(source, last_wins=True)
    if tool_of(file) == OURS:
        file.refuse_repeats()
    return file


@dataclass(frozen=True)
class Converted:
    draft: Draft
    ledgers: dict[str, Ledger]  # by stage; a job of one has no name for it

    @property
    def faults(self) -> list[Diagnosis]:
        return list({str(fault): fault for ledger in self.ledgers.values() for fault in ledger.faults}.values())

    @property
    def outcomes(self) -> list[Outcome]:
        """A key that several stages have met has the fate that says most."""
        order = ["not needed", "overruled", "default", "unsupported", "translated"]
        best: dict[tuple[str, str], Outcome] = {}

        def weight(outcome: Outcome) -> int:
            return -1 if outcome.detail == chatllama.ELSEWHERE else order.index(outcome.fate)

        for ledger in self.ledgers.values():
            for key, outcome in ledger.outcomes.items():
                best[key] = max(best.get(key, outcome), outcome, key=weight)
        return list(best.values())

    @property
    def notes(self) -> list[Note]:
        named = ((f"stage {name}: " * bool(name), ledger) for name, ledger in self.ledgers.items())
        return [Note(label + note.text, note.warning) for label, ledger in named for note in ledger.notes]

    @property
    def worked_out(self) -> list[str]:
        return [
            f"stage {name}: " * bool(name) + text for name, each in self.ledgers.items() for text in each.worked_out
        ]

    def announce(self, emit: Emit) -> None:
        idle: dict[tuple[str, str], list[str]] = {}
        for claim, fate, reason in self.outcomes:
            if fate == "not needed" and reason != NOTHING:
                idle.setdefault((claim.file, reason), []).append(claim.name)
            elif fate == "overruled" and reason.endswith(AGAIN):
                emit(Note(f"{claim.place}: {claim.name} is overruled {reason}"))
        for (file, reason), names in idle.items():
            emit(Note(f"{file}: not needed, since {reason}: {', '.join(names)}"))
        for note in [*map(Note, self.worked_out), *self.notes]:
            emit(note)


def convert(
    file: Draft, overrides: Sequence[str] = (), stage: str | None = None, keeps_missing: bool = False
) -> Converted:
    """Overrides may be of our keys or of the file's own. `stage` is ChatLLaMA's --type."""
    tool = tool_of(file)
    if stage and tool != "ChatLLaMA":
        message = f"--type is for ChatLLaMA's config, and {file.name} is {tool}'s"
        raise Diagnosis("bad-config", message, help="leave it out")
    theirs = [each for each in overrides if tool != OURS and not _is_ours(each)]
    ours = [each for each in overrides if each not in theirs]
    if tool == "axolotl":  # which has a key of that name too
        theirs += [each for each in ours if re.fullmatch(r"\s*adapter\s*=\s*(null|~)?\s*", each)]
    changed = file.overridden(theirs)
    if tool == "ChatLLaMA":
        return _chatllama(file, changed, ours, (stage or "all").lower(), keeps_missing)
    ledger = Ledger(file if tool == OURS else Draft({}, file.name))
    if tool == "axolotl":
        axolotl.translate(changed, ledger, ours)
    else:
        ledger.override(ours)
    if tool in ("DeepSpeed", "accelerate"):
        (deepspeed.translate if tool == "DeepSpeed" else accelerate.translate)(changed, ledger)
    merge(ledger, keeps_missing)
    return Converted(ledger.draft, {"": ledger})


def _chatllama(file: Draft, changed: Draft, ours: list[str], stage: str, keeps_missing: bool) -> Converted:
    if stage not in ("all", *chatllama.STAGES):
        raise Diagnosis("bad-config", f"--type is {stage.upper()}", help="use ACTOR, REWARD, RL or ALL")
    chosen = chatllama.STAGES if stage == "all" else (stage,)
    critic, reward = (("critic_config", "model"), ("reward_config", "model"))
    were_the_same = changed.at(critic) == file.at(critic) == file.at(reward)  # before an override of the reward's
    same_scorers = were_the_same or changed.at(critic) in (None, changed.at(reward))
    job = chatllama.Job(changed, ours, chosen, same_scorers)
    ledgers = {name: job.stage(name, keeps_missing) for name in chosen}
    if len(ledgers) == 1:
        return Converted(ledgers[stage].draft, {"": ledgers[stage]})
    return Converted(chatllama.joined(ledgers, job.output), ledgers)


def _is_ours(override: str) -> bool:
    """axolotl's `adapter` and `optimizer` are words, and ours are sections."""
    key, _, value = (part.strip() for part in override.partition("="))
    if key in ("adapter", "optimizer") and not value.startswith("{") and value.lower() not in ("", "null", "~"):
        return False
    section, sections = key.partition(".")[0], [*Config.model_fields, "stages"]
    is_theirs = any(name.partition(".")[0] == section for table in TOOLS.values() for name in table)
    is_mistyped = "." in key and not is_theirs and difflib.get_close_matches(section, sections, cutoff=0.75)
    return bool(section in sections or is_mistyped) and not key.startswith(("optimizer.params", "optimizer.type"))
