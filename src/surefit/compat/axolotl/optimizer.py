"""axolotl's keys for the optimizer and its schedule."""

import math
import re
from typing import Any

from surefit.compat.axolotl.keys import OPTIMIZERS, SCHEDULES
from surefit.compat.key_reader import Given, is_off
from surefit.compat.key_rules import Translated
from surefit.compat.merged_settings import Claim, plain
from surefit.config import Config
from surefit.config.intervals import share, steps_in
from surefit.core.diagnoses import Diagnosis

KWARGS = "lr_scheduler_kwargs."
# axolotl builds these itself, and passes them all of optim_args. Each has its library's betas and eps.
BUILT_BY_AXOLOTL = {"optimi_adamw": ([0.9, 0.99], 1e-6), "ao_adamw_fp8": ([0.9, 0.999], 1e-8)}
# By argument, our key. It is None for one of speed or rounding, and for one that each group of weights overrides.
ADAM_ARGUMENTS = {
    **{name: f"optimizer.{name}" for name in ("betas", "eps")},
    **dict.fromkeys(("foreach", "triton", "kahan_sum", "block_size", "bf16_stochastic_round", "weight_decay")),
}


def translate_optimizer(given: Given, rate: float) -> None:
    ledger = given.ledger
    if named := given["optimizer"]:
        given.apply(Translated("optimizer.name", OPTIMIZERS), named)
        if named.value.lower() in OPTIMIZERS and re.search("4bit|fp8", named.value):
            ledger.warn(f"{named}; its moments are kept in 8 bits here")
        if named.value.lower() in OPTIMIZERS and named.value.lower().startswith("paged"):
            ledger.claim("optimizer.paged", named.giving(True))
    name = given.value("optimizer", "adamw_torch_fused").lower()
    arguments = _arguments(given, name)
    if ledger.value("optimizer.name", "adamw").startswith("adamw"):
        arguments = _moments(given, name) | arguments
    for key, claim in arguments.items():
        ledger.claim(key, claim)
    if factors := _rate_factors(given, rate):
        ledger.claim(
            "optimizer.lr_factors", next(iter(factors.values())).giving({k: c.value for k, c in factors.items()})
        )


def _moments(given: Given, name: str) -> dict[str, Claim]:
    first, second, found = given["adam_beta1"], given["adam_beta2"], {}
    if name in BUILT_BY_AXOLOTL and (named := given["optimizer"]):
        found = dict(zip(("optimizer.betas", "optimizer.eps"), map(named.giving, BUILT_BY_AXOLOTL[name]), strict=True))
        if not (first and second):
            given.ledger.set_aside(first or second, f"axolotl gives {name} its betas only if both are set", warns=True)
            first = second = None
    if beta := first or second:
        found["optimizer.betas"] = beta.giving([first.value if first else 0.9, second.value if second else 0.999])
    return found | ({"optimizer.eps": eps} if (eps := given.first("adam_epsilon", "adam_eps")) else {})


def _arguments(given: Given, name: str) -> dict[str, Claim]:
    """Return what optim_args sets, by our keys. transformers hands none of it to AdamW or Adafactor."""
    ledger, listed = given.ledger, given["optim_args"]
    if not listed:
        return {}
    if name != "sgd" and name not in BUILT_BY_AXOLOTL:
        reason = f"axolotl does not pass it on to {name} either; see adam_epsilon, adam_beta1 and adam_beta2"
        ledger.set_aside(listed, reason, warns=name in OPTIMIZERS)
        return {}
    values = listed.value
    if isinstance(values, str):
        values = dict(pair.partition("=")[::2] for pair in values.replace(" ", "").split(","))
    keys: dict[str, str | None] = ADAM_ARGUMENTS
    if name == "sgd":  # transformers picks these, and drops the rest
        lacking = [key for key in ("dampening", "nesterov") if plain(values.get(key)) and not is_off(values[key])]
        keys = {key: None for key in values if key not in lacking} | {"momentum": "optimizer.momentum"}
    for key in values.keys() - keys.keys():
        ledger.lacks(listed, f"the argument {key} of {name}", "remove it")
    return {ours: listed.giving(plain(value)) for key, value in values.items() if (ours := keys.get(key))}


def _rate_factors(given: Given, rate: float) -> dict[str, Claim]:
    """The first pattern that matches counts."""
    ledger, factors, embeddings = given.ledger, {}, "embed_tokens|lm_head"
    if ledger.held("adapter.type") and (ratio := given["loraplus_lr_ratio"]):
        factors["lora_B|lora_magnitude_vector"] = ratio
        if "embed" in str(ledger.value("adapter.targets")):
            factors["lora_embedding_"] = ratio.giving(given.value("loraplus_lr_embedding", 1e-6) / rate)
        return factors
    if ledger.held("adapter.type"):  # there, whatever is trained in full beside an adapter counts as an embedding
        adapted = re.findall(embeddings, str(ledger.value("adapter.targets")))
        embeddings = "|".join(["modules_to_save"] * bool(ledger.value("adapter.modules_to_save")) + adapted)
    if embeddings and (own := given.first("embedding_lr_scale", "embedding_lr")):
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


def translate_schedule(given: Given, config: Config) -> None:
    ledger, steps, name = given.ledger, config.train.steps, given.value("lr_scheduler", "cosine").strip().lower()
    if name == "warmup_stable_decay" and (shape := given[KWARGS + "decay_type"]):
        given.apply(Translated("optimizer.schedule", {"cosine": "cosine", "linear": "linear"}), shape)
    elif named := given["lr_scheduler"]:
        given.apply(Translated("optimizer.schedule", SCHEDULES), named)
    warmup: Any = 0
    if name == "constant":
        given.set_aside("lr_scheduler: constant has no warmup there either", "warmup_")
    elif asked := given.first("warmup_steps", "warmup_ratio"):
        warmup = share(asked.value) if 0 < asked.value < 1 or asked.name == "warmup_ratio" else asked.value
        warmup = 2 if warmup == 1 else warmup  # as axolotl does
        ledger.claim("optimizer.warmup_steps", asked.giving(warmup))
    else:
        warmup = min(100, math.floor(0.03 * steps)) if steps else "3%"
        ledger.assume("optimizer.warmup_steps", warmup, "axolotl")
    if name.startswith("constant"):
        return
    if name == "cosine" and not given.value("rl") and (quadratic := given.on("lr_quadratic_warmup")):
        ledger.claim("optimizer.warmup_shape", quadratic.giving("quadratic"))
        given.set_aside("after a quadratic warmup the rate falls to 0 there too", "cosine_")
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
    elif name == "polynomial":
        ledger.assume("optimizer.min_lr_ratio", min(1.0, 1e-7 / config.rate), "axolotl")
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
