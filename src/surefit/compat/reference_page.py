"""Builds docs/their-keys.md from the tables of rules."""

from collections.abc import Iterable

from surefit.compat import accelerate, deepspeed
from surefit.compat.axolotl import keys as axolotl
from surefit.compat.axolotl import prompts
from surefit.compat.chatllama import keys as chatllama
from surefit.compat.key_rules import Combined, NotNeeded, Rule, Rules, Translated, Unsupported

OPENING = """# Other tools' keys

`surefit convert --page` makes this page from the tables that read the files. [Your own config](their-configs.md) says
how files are combined. `*` matches anything, and the row for a section covers every key in it. Any other key is unknown
and stops the run. In an axolotl file it is only listed and ignored, unless it looks like a misspelled key."""


def page() -> str:
    names = {
        "Instruction types": prompts.INSTRUCTIONS,
        "Other types for SFT": ["chat_template", "sharegpt", "completion", "pretrain", "input_output"],
        "Preference types": ["chat_template.*", "bradley_terry.chat_template", "passthrough", "MODULE.FUNCTION"]
        + [f"{family}.{variant}" for family in prompts.FAMILIES for variant in prompts.VARIANTS],
        "Chat templates": [*prompts.TEMPLATES, "jinja", "tokenizer_default_fallback_*"],
        "Chat templates that work only with the model that each comes from": prompts.MODEL_TEMPLATES,
        "Conversations of the sharegpt type": prompts.CONVERSATIONS,
        "Optimizers": axolotl.OPTIMIZERS,
        "Schedules": axolotl.SCHEDULES,
    }
    tables: dict[str, Rules] = {
        "axolotl": axolotl.KEYS,
        "axolotl: an entry of `datasets`": axolotl.DATASET,
        "axolotl: a dataset's `type`, as a section": axolotl.CUSTOM_TYPE,
        "axolotl: plugins (any other stops the run)": axolotl.PLUGINS,
        "DeepSpeed": deepspeed.KEYS,
        "accelerate": accelerate.KEYS,
        "ChatLLaMA": chatllama.KEYS,
        "ChatLLaMA's PEFT file": chatllama.PEFT,
    }
    parts = [f"## {title}\n\n{_rows(rules)}" for title, rules in tables.items()]
    parts.insert(1, "\n".join(f"- {kind}: {_listed(listed)}" for kind, listed in names.items()))
    return "\n\n".join([OPENING, *parts])


def _rows(rules: Rules) -> str:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, rule in rules.items():
        groups.setdefault(_described(rule), []).append(name)
    order = ["translated", "not needed", "unsupported: warns", "unsupported: stops"]
    rows = sorted(groups.items(), key=lambda row: order.index(row[0][0]))
    lines = [f"| {_listed(names)} | {word} | {detail} |" for (word, detail), names in rows]
    return "\n".join(["| keys | outcome | our key, the reason, or the missing feature |", "|---|---|---|", *lines])


def _described(rule: Rule) -> tuple[str, str]:
    match rule:
        case Translated(key, choices) if choices and set(choices) != {"true", "false"}:
            usable = (word for word, meaning in choices.items() if not isinstance(meaning, Unsupported))
            return "translated", f"`{key}`, from {', '.join(word for word in usable if not word.isdecimal())}"
        case Translated(key) | Combined(key):
            return "translated", key if " " in key else f"`{key}`"
        case NotNeeded(reason):
            return "not needed", reason.replace("<think>", "`<think>`")
    assert isinstance(rule, Unsupported)
    return f"unsupported: {'stops' if rule.stops else 'warns'}", rule.feature


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
