"""Writes the Jinja of a template: one that ships by name, one for a prompt's format, and settings for any."""

import json
from collections.abc import Mapping
from typing import Any

from surefit.config.data import PromptFormat, parts_of
from surefit.data.tokenization.chat_template import shipped

QWENS_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
# The formats of model families: a file, and its settings. They are used as they are, with no token added.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("alpaca_bare", "cohere", "deepseek_v2", "exaone", "gemma", "llama3", "vicuna")},
    "chatml_bare": ("chatml", {}),
    "mistral_v1": ("mistral", {"gaps": [" ", " ", " ", " "]}),
    "mistral_v3": ("mistral", {"gaps": ["", " ", "", " "], "system_goes_last": True, "trims": True}),
    "mistral_tekken": ("mistral", {"gaps": ["", "", "", ""], "system_goes_last": True}),
    "phi3": ("phi3", {"opens": True}),
    "phi3.5": ("phi3", {}),
    "qwen2.5": ("qwen", {"usual_system": QWENS_SYSTEM}),
    "qwen3": ("qwen", {"thinks": True}),
}


def literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def settings(values: Mapping[str, Any]) -> str:
    return "".join(f"{{%- set {name} = {literal(value)} -%}}\n" for name, value in values.items())


def family(name: str) -> str:
    file, values = FAMILIES[name]
    return settings(values) + shipped(file)


def with_system(text: str) -> str:
    """What goes before a template, so that a conversation with no system turn gets this one."""
    turn = literal([{"role": "system", "content": text}])
    return f"{{%- set messages = messages if messages[0].role == 'system' else {turn} + messages -%}}\n"


def prompt_template(prompt: PromptFormat) -> str:
    asked = _filled(prompt.format)
    if prompt.no_input_format:
        asked = f"({asked}) if message.input else ({_filled(prompt.no_input_format)})"
    system = _filled(prompt.system_format or "{system}\n\n")
    return "\n".join(
        [
            "{%- for message in messages -%}",
            f"    {{%- if message.role == 'system' -%}}{{{{- {system} -}}}}",
            f"    {{%- elif message.role == 'user' -%}}{{{{- {asked} -}}}}",
            f"    {{%- else -%}}{{{{- ({_filled(prompt.answer_format)}).removesuffix(eos_token) + eos_token -}}}}",
            "    {%- endif -%}",
            "{%- endfor -%}",
        ]
    )


def _filled(format: str) -> str:
    """As an expression. The user's text is only ever inside a literal."""
    parts = []
    for text, name in parts_of(format):
        parts += [literal(text)] * bool(text)
        parts += ["message.get('input', '')" if name == "input" else "message.content"] * bool(name)
    return " + ".join(parts)
