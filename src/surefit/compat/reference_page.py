"""The page of the manual that is made from the tables."""

from collections.abc import Iterable

from surefit.compat import accelerate, deepspeed
from surefit.compat.axolotl import keys as axolotl
from surefit.compat.axolotl import prompts
from surefit.compat.chatllama import keys as chatllama
from surefit.compat.key_rules import Combined, Fate, NotNeeded, Table, Translated, Unsupported

OPENING = """# Other tools' keys

`surefit convert --page` makes this page from the tables that read the files. [Your own config](their-configs.md) says
how they are combined. `*` stands for anything, and a section's fate is that of every key in it.
Any other key is unknown. In an axolotl file it is listed and passed over, unless it is a near miss."""


def page() -> str:
    names = {
        "Instruction types": prompts.INSTRUCTIONS,
        "Other types for SFT": ["chat_template", "sharegpt", "completion", "pretrain", "input_output"],
        "Preference types": ["chat_template.*", "bradley_terry.chat_template", "passthrough", "MODULE.FUNCTION"]
        + [f"{family}.{variant}" for family in prompts.FAMILIES for variant in prompts.VARIANTS],
        "Chat templates": [*prompts.TEMPLATES, "jinja", "tokenizer_default_fallback_*"],
        "Chat templates, for the model that each comes from": prompts.MODELS_OWN,
        "Conversations of the sharegpt type": prompts.CONVERSATIONS,
        "Optimizers": axolotl.OPTIMIZERS,
        "Schedules": axolotl.SCHEDULES,
    }
    tables: dict[str, Table] = {
        "axolotl": axolotl.KEYS,
        "axolotl: an entry of `datasets`": axolotl.DATASET,
        "axolotl: a dataset's `type`, as a section": axolotl.CUSTOM_TYPE,
        "axolotl: plugins (any other stops the run)": axolotl.PLUGINS,
        "DeepSpeed": deepspeed.KEYS,
        "accelerate": accelerate.KEYS,
        "ChatLLaMA": chatllama.KEYS,
        "ChatLLaMA's PEFT file": chatllama.PEFT,
    }
    parts = [f"## {title}\n\n{_rows(table)}" for title, table in tables.items()]
    parts.insert(1, "\n".join(f"- {kind}: {_listed(listed)}" for kind, listed in names.items()))
    return "\n\n".join([OPENING, *parts])


def _rows(table: Table) -> str:
    by_fate: dict[tuple[str, str], list[str]] = {}
    for name, fate in table.items():
        by_fate.setdefault(_described(fate), []).append(name)
    order = ["translated", "not needed", "unsupported: warns", "unsupported: stops"]
    rows = sorted(by_fate.items(), key=lambda row: order.index(row[0][0]))
    lines = [f"| {_listed(names)} | {word} | {detail} |" for (word, detail), names in rows]
    return "\n".join(["| keys | fate | to what, or why |", "|---|---|---|", *lines])


def _described(fate: Fate) -> tuple[str, str]:
    match fate:
        case Translated(key, choices) if choices and set(choices) != {"true", "false"}:
            usable = (word for word, meaning in choices.items() if not isinstance(meaning, Unsupported))
            return "translated", f"`{key}`, from {', '.join(word for word in usable if not word.isdecimal())}"
        case Translated(key) | Combined(key):
            return "translated", key if " " in key else f"`{key}`"
        case NotNeeded(reason):
            return "not needed", reason.replace("<think>", "`<think>`")
    assert isinstance(fate, Unsupported)
    return f"unsupported: {'stops' if fate.stops else 'warns'}", fate.feature


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
