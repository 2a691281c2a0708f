"""The arithmetic that a job cannot do without, and how fast the machine multiplies matrices."""

import json
import subprocess
import sys
import time
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from jobs import Job

from running import Result

SIDE = {"cpu": 1024, "cuda": 8192}


def product_rate(device: str, precision: str) -> float:
    """Operations a second, at best. In a process of its own, which leaves a GPU free afterwards."""
    return float(subprocess.run([sys.executable, __file__, device, precision], capture_output=True, check=True).stdout)


def useful_operations(job: Job, ours: Result, first_step: int) -> float:
    """Of the products with weights, and of attention. Nothing recomputed or padded; a pair's prompt once."""
    from transformers import AutoConfig

    config, asked = AutoConfig.from_pretrained(job.for_peers["model"]), job.for_peers
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or getattr(config, "d_ff", None) or 4 * width
    queries = config.num_attention_heads * (getattr(config, "d_kv", None) or width // config.num_attention_heads)
    keys = queries * getattr(config, "num_key_value_heads", config.num_attention_heads) // config.num_attention_heads
    attention = 2 * width * (queries + keys)
    block = attention + (2 if config.model_type == "gpt2" else 3) * width * inner
    tokens, supervised, pairs = sum(ours.tokens[first_step:]), sum(ours.supervised[first_step:]), 0.0
    rows = list(map(json.loads, Path(asked["rows"]).read_text().splitlines()))[first_step * asked["batch_size"] :]
    for row in rows if "input_ids" in rows[0] else ():
        own, other = row["input_ids"], row.get("rejected", {}).get("input_ids", [])
        shared = len(list(takewhile(bool, map(eq, own, other))))
        tokens, pairs = tokens - shared, pairs + (len(own) ** 2 + len(other) ** 2 - shared**2) / 2
    in_blocks = layers * (tokens * block + 2 * pairs * queries + tokens * attention / 2 * config.is_encoder_decoder)
    return 2 * (job.passes * in_blocks + job.head_passes * supervised * width * config.vocab_size)


def _best_rate(device: str, precision: str) -> float:
    import torch

    from surefit.kernels.products import product

    side, best = SIDE[device], float("inf")
    matrix: Any = torch.randn(side, side, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    for _ in range(100):
        began = time.perf_counter()
        product(matrix, matrix.T)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best


if __name__ == "__main__":
    print(_best_rate(*sys.argv[1:]))
