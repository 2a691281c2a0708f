"""Real chat templates, as TRL collects them, on the tiny tokenizer and the tiny models."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import torch

import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
DEEPSEEKS_END = "<｜end▁of▁sentence｜>"  # noqa: RUF001
MARKERS = re.compile(
    r'<｜[^｜]+｜>|<\|[\w"]+\|>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]'  # noqa: RUF001
    r"|</?(?:think|tool_call|tool_response)>|</assistant>"
)
END_OF_TEXT = {"deepseek": DEEPSEEKS_END, "gptoss": "<|return|>", "glm": "<|endoftext|>", "llama3": "<|eot_id|>"}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name, chat_template=None):
    """It has the markers of that family as tokens."""
    found = tiny.tokenizer()
    found.chat_template = chat_template or source(name)
    found.add_tokens(sorted(set(MARKERS.findall(str(found.chat_template)))), special_tokens=True)
    end = next((end for family, end in END_OF_TEXT.items() if name.startswith(family)), found.eos_token)
    found.add_special_tokens({"eos_token": end})
    return found


def save(name, folder, chat_template=None, untrained=(), kind="llama", **changes):
    """A tiny model with that template. The `untrained` tokens share one row with two spare ones, as in a base model."""
    own = tokenizer(name, chat_template)
    shutil.rmtree(folder, ignore_errors=True)
    settings = {"vocab_size": len(own) + 2, "eos_token_id": own.eos_token_id, "max_position_embeddings": 2048}
    tiny.save(kind, folder, **settings | changes)
    own.save_pretrained(folder)
    if untrained:
        network = tiny.load(folder)
        with torch.no_grad():
            for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
                layer.weight[[*own.convert_tokens_to_ids(untrained), -2]] = layer.weight[-1].clone()
        network.save_pretrained(folder)
    return f"model.name={folder}"
