"""axolotl's keys for the optimizer and its schedule."""

import math
import re
from typing import Any

from surefit.compat.axolotl.keys import OPTIMIZERS
from surefit.compat.fates import Translated
from surefit.compat.ledger import Claim, plain
from surefit.compat.reading import Given
from surefit.config import Config
from surefit.config.spans import share, steps_in
from surefit.diagnoses import Diagnosis

KWARGS = "lr_scheduler_kwargs."


def translate_optimizer(given: Given, rate: float) -> None:
    ledger = given.ledger
    if named := given["optimizer"]:
        given.apply(Translated("optimizer.name", OPTIMIZERS), named)
        if named.value.lower() in OPTIMIZERS and re.search("4bit|fp8", named.value):
            ledger.warn(f"{named}; its moments are kept in 8 bits here")
        if named.value.lower() in OPTIMIZERS and named.value.lower().startswith("paged"):
            ledger.claim("optimizer.paged", named.giving(True))
    if ledger.value("optimizer.name", "adamw").startswith("adamw"):
        first, second = given["adam_beta1"], given["adam_beta2"]
        if beta := first or second:
            ledger.claim(
                "optimizer.betas", beta.giving([first.value if first else 0.9, second.value if second else 0.999])
            )
        if eps := given.first("adam_epsilon", "adam_eps"):
            ledger.claim("optimizer.eps", eps)
    if factors := _rate_factors(given, rate):
        ledger.claim(
            "optimizer.lr_factors", next(iter(factors.values())).giving({k: c.value for k, c in factors.items()})
        )


def _rate_factors(given: Given, rate: float) -> dict[str, Claim]:
    """The first pattern that matches counts."""
    ledger, factors, embeddings = given.ledger, {}, "embed_tokens|lm_head"
    if ledger.held("adapter.type") and (ratio := given["loraplus_lr_ratio"]):
        factors["lora_B|lora_magnitude_vector"] = ratio
        if "embed" in str(ledger.value("adapter.targets")):
            factors["lora_embedding_"] = ratio.giving(given.value("loraplus_lr_embedding", 1e-6) / rate)
    if own := given.first("embedding_lr_scale", "embedding_lr"):
        factors[embeddings] = own.giving(own.value / (rate if own.name == "embedding_lr" else 1))
    groups = given["lr_groups"]
    for group in groups.value if groups else ():
        assert groups
        modules, own_rate = group.get("modules"), plain(group.get("lr"))
        if isinstance(modules, list) and isinstance(own_rate, float):
            factors["|".join(re.escape(str(name)) for name in modules)] = groups.giving(own_rate / rate)
        else:
            ledger.refuse(
                Diagnosis("bad-config", "each of lr_groups needs a list of modules, and an lr", at=groups.place)
            )
    return factors


def translate_schedule(given: Given, name: str, config: Config) -> None:
    ledger, steps = given.ledger, config.train.steps
    warmup: Any = 0
    if name == "constant":
        given.set_aside("lr_scheduler: constant has no warmup there either", "warmup_")
    elif asked := given.first("warmup_steps", "warmup_ratio"):
        warmup = share(asked.value) if 0 < asked.value < 1 or asked.name == "warmup_ratio" else asked.value
        ledger.claim("optimizer.warmup_steps", asked.giving(warmup))
    else:
        warmup = min(100, math.floor(0.03 * steps)) if steps else "3%"
        ledger.assume("optimizer.warmup_steps", warmup, "axolotl")
    if name.startswith("constant"):
        return
    if (cycles := given[KWARGS + "num_cycles"]) and cycles.value != (1 if name == "cosine_with_restarts" else 0.5):
        ledger.lacks(cycles, "a schedule of several cycles", "remove it")
    names = ("cosine_min_lr_ratio",) * (name == "cosine") + tuple(
        KWARGS + key for key in ("min_lr_rate", "min_lr_ratio")
    )
    if least := given.first(*names):
        ledger.claim("optimizer.min_lr_ratio", least)
    elif least := given.first(KWARGS + "min_lr", KWARGS + "lr_end"):
        ledger.claim("optimizer.min_lr_ratio", least.giving(least.value / config.rate))
    if name == "cosine" and least and least.value and (end := given.on("cosine_constant_lr_ratio")):
        ledger.claim("optimizer.decay_end", end.giving(share(end.value)))
    if name == "warmup_stable_decay":
        _late_decay(given, warmup, steps)


def _late_decay(given: Given, warmup: Any, steps: int | None) -> None:
    ledger, decay, stable = given.ledger, given[KWARGS + "num_decay_steps"], given[KWARGS + "num_stable_steps"]
    if not decay:
        ledger.refuse(
            Diagnosis("bad-config", f"warmup_stable_decay needs {KWARGS}num_decay_steps"), "optimizer.schedule"
        )
        return
    ledger.claim("optimizer.decay_steps", decay)
    if stable and isinstance(warmup, str) and not steps:
        ledger.lacks(stable, "stable steps after a warmup of unknown length", "give warmup_steps or max_steps")
    elif stable:
        before = steps_in(warmup, steps or 0) if isinstance(warmup, str) else int(warmup)
        ledger.claim("optimizer.decay_end", stable.giving(before + stable.value + decay.value))
