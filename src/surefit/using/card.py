"""The model card of an export. It holds no row of the data, and no path of the machine that trained."""

import re
from pathlib import Path
from typing import Any

import yaml

from surefit.config import HUB_ID, Config
from surefit.models.architecture import Architecture
from surefit.training.folder import SIDES, RunFolder

USE = """\
from {library} import {loader}
from transformers import AutoTokenizer{imports}

name = "."  # this folder, or its id on the Hub
tokenizer = AutoTokenizer.from_pretrained(name)
model = {loader}.from_pretrained(name)
"""
ASK = """\
turns = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
"""
CONTINUE = 'inputs = tokenizer("Hello", return_tensors="pt")\n'
GENERATE = """\
settings = GenerationConfig.from_pretrained(name)  # it holds the stop tokens
output = model.generate(**inputs, generation_config=settings, max_new_tokens=128)
print(tokenizer.decode(output[0]))
"""


def model_card(run: RunFolder, config: Config, architecture: Architecture, adapted: bool, has_turns: bool) -> str:
    task = "text-classification" if architecture.scores else "text-generation"
    front: dict[str, Any] = {"library_name": "peft" if adapted else "transformers", "pipeline_tag": task}
    front["tags"] = ["surefit", config.objective.type]
    if (base := _public(config.model.name)) == config.model.name and not Path(base).exists():
        front |= {"base_model": base, "base_model_relation": "adapter" if adapted else "finetune"}
    method = f"a {config.adapter.type} adapter{', merged' * (not adapted)}" if config.adapter else "every weight"
    sources = ", ".join(_code(_public(source.path)) for source in config.data.train)
    summary = run.summary()
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---",
        f"# {_code(run.path.resolve().name)}",
        f"{_code(base)}, trained by {config.objective.type} ({method}) on {sources} for "
        f"{summary['exported_step']:,} steps, with surefit. The base model's licence applies.",
        "## Use",
        f"```python\n{_use(architecture, adapted, has_turns)}```",
        *_scores(run),
        "## Training",
        _fenced(yaml.safe_dump(_settings(config), sort_keys=False, default_flow_style=None)),
        ", ".join(f"{name} {version}" for name, version in summary.get("versions", {}).items()),
    ]
    return "\n\n".join(parts) + "\n"


def _use(architecture: Architecture, adapted: bool, has_turns: bool) -> str:
    loader = architecture.auto_class.__name__.replace("Auto", "AutoPeft" if adapted else "Auto")
    names = {"library": "peft" if adapted else "transformers", "loader": loader}
    if architecture.scores:
        return USE.format(**names, imports="")
    return USE.format(**names, imports=", GenerationConfig") + (ASK if has_turns else CONTINUE) + GENERATE


def _scores(run: RunFolder) -> list[str]:
    """Those of `surefit eval`, unless it was given other rows, which may have been trained on."""
    found = run.scores() if run.scores().get("held_out") else {}
    rows = [
        f"| {_code(name)} | " + " | ".join(f"{own[side]:.4g}" if side in own else "" for side in SIDES) + " |"
        for name, own in (found.get("scores") or run.held_out()).items()
    ]
    parts = ["## Held-out scores", "\n".join(["| | base | this model |", "|---|---|---|", *rows])]
    if found.get("examples"):
        parts.append(f"On {found['examples']:,} examples, and {len(found['answers']):,} greedy answers.")
    return parts if rows else []


def _settings(config: Config) -> dict[str, Any]:
    wanted: dict[str, Any] = {
        "model": {"quantize"},
        "adapter": {"type", "rank", "alpha", "dropout", "virtual_tokens"},
        "data": {"format", "max_length"},
        "objective": set(type(config.objective).model_fields) - {"rewards", "critic"},
        "train": {"epochs", "batch_size", "batch_tokens", "precision", "seed"},
        "optimizer": {"name", "lr", "schedule", "warmup_steps", "weight_decay", "clip"},
    }
    return config.model_dump(mode="json", include=wanted, exclude_none=True)


def _public(name: str) -> str:
    """A Hub id as it is, and of a path its last part."""
    is_on_hub = re.fullmatch(HUB_ID, name) and not Path(name).exists() and not re.search(r"\.[a-z]+$", name)
    return name if is_on_hub else Path(name).name


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(found) + 1 for found in re.findall("`+", text))])


def _code(text: str) -> str:
    text = " ".join(text.replace("|", "¦").split())
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}" if "`" in text else f"`{text}`"


def _fenced(text: str) -> str:
    return f"{_ticks(text, 3)}yaml\n{text}{_ticks(text, 3)}"
