"""Builds the config's JSON Schema, for editors, and the reference page that is made from it."""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from surefit.config.schema import Config

PAGE_OPENING = """\
# Config

<!-- Made by `surefit schema --page`, from the schema and src/surefit/config/keys.toml. -->

A config is a YAML file. [Other tools' files](their-configs.md) also run unchanged.

- An unknown key is an error. So is a key given twice with different values, and a key that the chosen method would
  ignore, even at its default value.
- An empty value is unset.
- A key that takes text gets it as written: `007` and `no` stay text.
- Relative paths start at the working directory.
- A file may contain up to 1 MiB, 50,000 values and 32 levels.

`KEY=VALUE` after the file's name overrides a key:

```sh
surefit train run.yml optimizer.lr=1e-4 "adapter.targets=[q_proj, v_proj]" adapter=null "data.system=Route this: now"
```

The value is read as YAML, unless the key takes text. Then it is the text that was typed, with these exceptions:

| you type | it is read as |
|---|---|
| nothing, or `null` | unset |
| a value wholly in quotes, as `"one\\ntwo"` | YAML's quoted text |
| `[a, b]`, for a key that also takes a list | a list |
| `{path: x}`, for a key that also takes a section | a section; `{text}` has no colon, and is text |

Give one of `epochs` or `steps`, of `batch_size` or `batch_tokens`, of `eval` or `eval_share`, and of `prompt.format` or
`chat_template`. An override of one replaces the other.

A run's own `config.yaml` lists every key. In that file, a default that the method does not read counts as unset.

An editor that has the YAML language server completes and checks keys, if the file's first line names the schema.
`surefit init` writes such a line. For any other config, run `surefit schema > surefit.schema.json`, and add:

```yaml
# yaml-language-server: $schema=surefit.schema.json
```"""
BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
# A value of this type may be written in place of the whole section.
SHORT_FORMS = {"Source": "string", "WandbConfig": "boolean", "MlflowConfig": "boolean"}
# These keys are required, unless there are stages, each of which may give them instead.
REQUIRED = {"model": "name", "data": "train"}
WORDS = {"integer": "whole number", "string": "text", "boolean": "true, false", "array": "list", "object": "section"}
USER_CODE = r"^.+:\w+$"  # This matches FILE.py:NAME and MODULE:NAME.

Schema = dict[str, Any]


@cache
def _texts() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("keys.toml").read_text(encoding="utf-8"))


def _described() -> dict[str, Schema]:
    """Return pydantic's schema of each section, with the description of every key from keys.toml."""
    top = Config.model_json_schema()
    sections = top.pop("$defs") | {"Config": top}
    top["properties"]["stages"] = {"type": "object", "additionalProperties": {"$ref": "#/$defs/Config"}}
    for name, section in sections.items():
        texts = _texts()[name]
        meanings = _texts()[texts.get("inherits", name)]["keys"] | texts["keys"]
        for key, value in section["properties"].items():
            value.pop("title", None)
            for member in value.get("anyOf", [value]):
                if key in ("type", "loss") and member == {"type": "string"}:
                    member["pattern"] = USER_CODE
            value["description"] = meanings[key]
    return sections


def json_schema() -> Schema:
    """Return a schema that accepts the same short forms as a config. It does not know which keys conflict."""
    sections = _described()
    for name in ("Config", "ModelConfig", "DataConfig"):
        del sections[name]["required"]
    for name, section in sections.items():
        for key, value in section["properties"].items():
            shown = {word: value.pop(word) for word in ("description", "default") if word in value}
            section["properties"][key] = shown | {"anyOf": [_loosened(value), {"type": "null"}]}
        if name in SHORT_FORMS:
            sections[name] = {"anyOf": [section, {"type": SHORT_FORMS[name]}]}
    whole = {"required": list(REQUIRED), "properties": {name: {"required": [key]} for name, key in REQUIRED.items()}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "surefit config",
        "allOf": [{"$ref": "#/$defs/Config"}, {"required": ["output"]}],
        "if": {"not": {"required": ["stages"]}},
        "then": whole,
        "$defs": sections,
    }


def _loosened(value: Schema) -> Schema:
    """Allow a single item in place of a list, and a section that does not name its type."""
    value = {BOUNDS.get(word, word): each for word, each in value.items()}
    if arms := value.pop("oneOf", None) or value.get("anyOf"):
        return value | {"anyOf": list(map(_loosened, arms))}
    if isinstance(value.get("additionalProperties"), dict):
        return value | {"additionalProperties": _loosened(value["additionalProperties"])}
    if "items" in value:
        item = _loosened(value["items"])
        return {"anyOf": [value | {"items": item}, item]}
    return value


def page() -> str:
    sections, parts = _described(), [PAGE_OPENING]
    for name, texts in _texts().items():
        section = sections[name]
        required = section.get("required", ())
        rows = [
            f"| `{key}` | {_kinds(value)} | {_default(value, key in required)} | {value['description']} |"
            for key, value in section["properties"].items()
            if key in texts["keys"]
        ]
        table = "\n".join(["| key | takes | default | meaning |", "|---|---|---|---|", *rows])
        parts += filter(None, [f"## {texts['title']}", texts.get("before"), table, texts.get("after")])
    return "\n\n".join(parts)


def _kinds(value: Schema) -> str:
    if arms := value.get("anyOf") or value.get("oneOf"):
        return ", ".join(dict.fromkeys(filter(None, map(_kinds, arms))))
    if "enum" in value or "const" in value:
        return ", ".join(f"`{each}`" for each in value.get("enum") or [value["const"]])
    if value.get("pattern") == USER_CODE:
        return "`FILE.py:NAME`"
    kind: str = value.get("type", "object")
    return "" if kind == "null" else WORDS.get(kind, kind)


def _default(value: Schema, is_required: bool) -> str:
    default = value.get("default")
    if is_required or isinstance(default, dict) or default in (None, "", []):
        return "required" * is_required
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"
