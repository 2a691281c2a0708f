"""The jobs on which surefit is compared with its peers."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from learning import CHAT_MODEL, SENTIMENT, SMALL_MODEL, openings, verdicts
from synthetic import SHAPES, dolly_like, llama_shaped

from running import surefit

AS_GIVEN = {"overlong": "truncate", "chat_template": "none"}  # every row, as the text that the file has
BASE_MODEL, TRANSLATOR = "HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small"
LORA = {"adapter": {"rank": 16}}
ANSWERS, GROUP, NEW_TOKENS, PASSES, LONG = 32, 8, 16, 4, 2048

Config = dict[str, Any]
Settings = dict[tuple[str, str], dict[str, Any]]  # by tool and name


@dataclass(frozen=True)
class Job:
    config: Config
    for_peers: dict[str, Any]
    settings: Settings  # the best that is known of each peer
    slower_settings: Settings
    passes: int  # through the blocks, where a backward pass is one, and two if the weights are trained
    head_passes: int

    def compared(self, theirs: list[float], ours: list[float]) -> list[tuple[float, float]]:
        return [] if self.for_peers["objective"] in ("grpo", "ppo") else list(zip(theirs, ours, strict=True))


def trl(size: int, **more: Any) -> Settings:
    name = ", ".join([f"micro-batch {size}", *more])
    return {("TRL", name): {"per_device_train_batch_size": size, "gradient_checkpointing": False} | more}


def axolotl(size: int, **more: Any) -> Settings:
    return {("axolotl", ", ".join([f"micro-batch {size}", *more])): {"micro_batch_size": size} | more}


DEFAULTS: Settings = {("TRL", "defaults"): {}}


def _one_step(config: Config, scratch: Path) -> str:
    """Makes a model or an adapter that all tools can start from."""
    brief = {"train": {"steps": 1, "batch_size": 1}, "output": tempfile.mkdtemp(dir=scratch)}
    return surefit("train", config | brief, scratch, "checks.rehearsal=false")[0].strip()


def _on_tokens(config: Config, size: int, lr: float, steps: int, scratch: Path) -> tuple[Config, dict[str, Any]]:
    """surefit reads the rows as users have them, and its peers get the token ids that it makes."""
    config = config | {"train": config.get("train", {}) | {"steps": steps, "batch_size": size}, "output": str(scratch)}
    config |= {"optimizer": {"lr": lr, "schedule": "constant"}, "data": config["data"] | {"shuffle": False}}
    (scratch / "rows.jsonl").write_text(surefit("data", config, scratch, "--json", f"--limit={steps * size}")[0])
    if adapter := config.get("adapter") and _one_step(config, scratch):
        config["adapter"] = config["adapter"] | {"init_from": adapter}
    model, objective = config["model"], config.get("objective", {"type": "sft"})["type"]
    asked = {"model": model["name"], "nf4": "quantize" in model, "model_config": model.get("config", {})}
    asked |= {"objective": objective, "adapter": adapter, "rows": str(scratch / "rows.jsonl")}
    return config, asked | {"batch_size": size, "steps": steps, "lr": lr}


def instructions(method: str, data: Path, steps: int, scratch: Path) -> Job:
    config: Config = {"model": {"name": BASE_MODEL} | ({"quantize": "nf4"} if method == "qlora" else {})}
    config |= {"data": {"train": str(data / "alpaca/train.jsonl"), "max_length": 512, "overlong": "truncate"}}
    config, lr, passes = (config, 2e-5, 3) if method == "full" else (config | LORA, 2e-4, 2)
    best = trl(1) | axolotl(1)
    slower = DEFAULTS | trl(4, padding_free=True)
    if method == "lora":
        slower |= trl(2) | axolotl(2)
    return Job(*_on_tokens(config, 8, lr, steps, scratch), best, slower, passes, passes)


def translation(data: Path, steps: int, scratch: Path) -> Job:
    """With no dropout, under which no two tools' losses would agree.

    The peer gets whole steps: for T5, `Trainer` adds up its micro-batches' mean losses, which is another gradient.
    """
    fields = {"source": "translation.en", "target": "translation.de"}
    config = {"model": {"name": TRANSLATOR, "config": {"dropout_rate": 0.0}}}
    config |= {"data": {"train": str(data / "translation/train.jsonl"), "fields": fields}}
    config, asked = _on_tokens(config, 16, 1e-4, steps, scratch)
    return Job(config, asked | {"encoder_decoder": True}, trl(16), {}, 3, 3)


def pairs(objective: str, data: Path, steps: int, scratch: Path) -> Job:
    config = LORA | {"model": {"name": CHAT_MODEL}, "objective": {"type": objective}}
    config |= {"data": {"train": str(data / "preference/hh_train.jsonl"), "max_length": 512} | AS_GIVEN}
    best, passes = trl(1) | axolotl(1), (3, 3) if objective == "dpo" else (2, 0)
    return Job(*_on_tokens(config, 8, 2e-5, steps, scratch), best, DEFAULTS | trl(2), *passes)


def prompts(objective: str, data: Path, steps: int, scratch: Path) -> Job:
    """TRL's PPO needs a reward model and a separate critic that share the policy's tokenizer, so both get them."""
    model, rows = {"model": {"name": SMALL_MODEL}}, openings(data, scratch)["train"]
    if objective == "grpo":
        judge, own, size = SENTIMENT["model"], {"rewards": [SENTIMENT], "group_size": GROUP}, ANSWERS // GROUP
        passes = 6, 5  # sampling, the reference, an update; and a judge of the policy's size
    else:
        judged = {"data": {"train": verdicts(data, scratch)["train"]}, "objective": {"type": "reward"}}
        judge = _one_step(model | judged, scratch)
        own, size = {"rewards": [{"model": judge}], "critic": judge, "passes": PASSES}, ANSWERS
        passes = 5 + 6 * PASSES, 3 + 3 * PASSES
    own |= {"max_new_tokens": NEW_TOKENS}
    config = model | {"data": {"train": rows}, "objective": own | {"type": objective}}
    config |= {"train": {"batch_size": size, "steps": steps}, "optimizer": {"lr": 3e-6, "schedule": "constant"}}
    asked = own | {"objective": objective, "model": SMALL_MODEL, "rows": rows, "judge": judge}
    asked |= {"batch_size": ANSWERS, "steps": steps, "lr": 3e-6}
    best = trl(ANSWERS) | (axolotl(ANSWERS) if objective == "grpo" else {})
    return Job(config, asked, best, DEFAULTS | trl(ANSWERS // 2), *passes)


def long_rows(data: Path, steps: int, scratch: Path) -> Job:
    """For memory: each tool at its leanest, on one row of 2,048 tokens a step."""
    config = LORA | {"model": {"name": BASE_MODEL}, "train": {"recompute": True}}
    config |= {"data": {"train": str(data / "imdb/train.jsonl"), "format": "text", "blocks": True, "max_length": LONG}}
    leanest = trl(1, gradient_checkpointing=True) | axolotl(1, gradient_checkpointing=True)
    return Job(*_on_tokens(config, 1, 2e-4, steps, scratch), leanest, {}, 2, 2)


def from_config(name: str, _: Path | None, steps: int, scratch: Path) -> Job:
    """In full, except where one GPU could not hold that."""
    is_lora, size = name == "llama-8b", 8 if name == "llama-tiny" else 64
    rows = scratch / "random.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in dolly_like(steps * size, SHAPES[name]["vocab_size"])))
    config = {"model": {"name": llama_shaped(name, scratch)}, "data": {"train": str(rows), "max_length": LONG}}
    best = trl(size // 4, padding_free=True)
    slower = DEFAULTS | trl(size // 8, padding_free=True) | trl(size // 2, padding_free=True)
    passes = 2 if is_lora else 3
    return Job(
        *_on_tokens(config | LORA if is_lora else config, size, 2e-5, steps, scratch), best, slower, passes, passes
    )


JOBS: dict[str, Callable[..., Job]] = {
    **{method: partial(instructions, method) for method in ("lora", "full", "qlora")},
    "t5": translation,
    **{objective: partial(pairs, objective) for objective in ("dpo", "reward")},
    **{objective: partial(prompts, objective) for objective in ("grpo", "ppo")},
    "long": long_rows,
}
ON_CPU = list(JOBS)
JOBS |= {name: partial(from_config, name) for name in SHAPES}
