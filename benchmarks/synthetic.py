"""Models and rows that need no network."""

import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    name: dict(zip((*SIZES, "vocab_size", "tie_word_embeddings"), values, strict=True))
    for name, values in {
        "llama-1b": (2048, 8192, 16, 32, 8, 128256, True),
        "llama-8b": (4096, 14336, 32, 32, 8, 128256, False),
        "llama-tiny": (128, 384, 2, 4, 2, 2048, True),  # to try the command
    }.items()
}
# The twentieths of databricks-dolly-15k's lengths, in SmolLM2's tokens and Alpaca's template.
PROMPTS = (35, 36, 37, 38, 39, 40, 41, 42, 43, 45, 47, 50, 59, 77, 128, 176, 220, 273, 362, 604)
ANSWERS = (3, 7, 12, 15, 18, 23, 27, 31, 37, 43, 51, 59, 69, 80, 93, 106, 127, 156, 208, 384)


def dolly_like(count: int, vocabulary: int) -> Iterator[dict[str, list[int]]]:
    chance = random.Random(0)
    for _ in range(count):
        prompt, answer = (chance.choices(range(1, vocabulary), k=chance.choice(each)) for each in (PROMPTS, ANSWERS))
        yield {"input_ids": [*prompt, *answer, 0], "labels": [-100] * len(prompt) + [*answer, 0]}


def llama_shaped(name: str, scratch: Path) -> str:
    """A folder with random weights. It is made in a process of its own, which leaves the memory free afterwards."""
    subprocess.run([sys.executable, __file__, name, str(scratch / name)], capture_output=True, check=True)
    return str(scratch / name)


def _save(name: str, folder: str) -> None:
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = LlamaConfig(**SHAPES[name], max_position_embeddings=8192, bos_token_id=None, eos_token_id=0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"<{number}>": number for number in range(config.vocab_size)}, "<1>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<0>", pad_token="<0>").save_pretrained(folder)


if __name__ == "__main__":
    _save(*sys.argv[1:])
