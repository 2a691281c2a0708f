"""axolotl's keys for what is learned."""

from pathlib import Path
from typing import Any

from surefit.compat.axolotl.keys import GRPO_CHOICES
from surefit.compat.batch_size import IN_ANSWERS
from surefit.compat.key_reader import Given, one_of
from surefit.compat.merged_settings import Claim

LOSSES = {"dpo": "sigmoid", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo", "kto": "kto"}


def translate(given: Given) -> str:
    """Returns the method: sft, reward, grpo, or one of `LOSSES`."""
    ledger, rl, reward = given.ledger, given.on("rl"), given.on("reward_model")
    method = "reward" if reward else "sft"
    if rl:
        method = "dpo" if rl.value is True else rl.value.lower()
        if method not in ("grpo", *LOSSES):
            ledger.lacks(rl, method.upper(), one_of(method, ["grpo", *LOSSES]))
            method = "dpo"  # by which the other keys are judged
        ledger.claim("objective.type", rl.giving("dpo" if method in LOSSES else method))
        if method in LOSSES:
            _preference(given, rl, method)
        else:
            _grpo(given, rl)
    if reward:
        ledger.claim("objective.type", reward.giving("reward"))
        given.pass_on("center_rewards_coefficient")
    if kind := given.first("model_type", "type_of_model"):
        if kind.value.endswith("Classification") and not reward:
            ledger.lacks(kind, "classifiers, other than reward models", "remove it, or set reward_model to true")
        else:
            ledger.set_aside(kind, "it follows from the model's own files")
    if not rl and (noise := given.first("neftune_noise_alpha", "noisy_embedding_alpha")) and noise.value:
        if method == "sft":
            ledger.claim("objective.embedding_noise", noise)
        else:
            ledger.lacks(
                noise, f"NEFTune under {method}", "remove it: noise would spoil each comparison of two answers"
            )
    return method


def _preference(given: Given, rl: Claim, method: str) -> None:
    ledger, loss = given.ledger, rl.giving(LOSSES[method])
    if beta := given.first("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha"):
        ledger.claim("objective.beta", beta)
        ledger.record(beta, "translated", "objective.beta")
    if method == "dpo" and (listed := given["dpo_loss_type"]):
        weights = dict(zip(listed.value, given.value("dpo_loss_weights", [1] * len(listed.value)), strict=False))
        main = {name: weight for name, weight in weights.items() if name != "sft"}
        if len(weights) < len(listed.value) or main not in ({"sigmoid": 1}, {"ipo": 1}):
            ledger.lacks(listed, "this mix of DPO losses", "use sigmoid or ipo at a weight of 1, perhaps beside sft")
        loss = listed.giving("ipo" if "ipo" in main else "sigmoid")
        if "sft" in weights:
            ledger.claim("objective.sft_weight", listed.giving(weights["sft"]))
    ledger.claim("objective.loss", loss)
    own_keys = {
        "dpo": ("dpo_label_smoothing", "rpo_alpha"),
        "simpo": ("simpo_gamma", "cpo_alpha"),
        "kto": ("kto_desirable_weight", "kto_undesirable_weight"),
    }
    if method == "dpo" and loss.value == "ipo":
        given.set_aside("IPO has no label smoothing there either", "dpo_label_smoothing")
        given.pass_on("rpo_alpha")
    else:
        given.pass_on(*own_keys.get(method, ()))
    if method == "simpo":
        ledger.assume("objective.beta", 0.1, "axolotl")
        ledger.assume("objective.sft_weight", 1.0, "axolotl")


def _grpo(given: Given, rl: Claim) -> None:
    ledger = given.ledger
    ledger.claim(IN_ANSWERS, rl)
    if beta := given.first("trl.beta", "rl_beta", "dpo_beta"):
        ledger.claim("objective.kl_weight", beta)
        ledger.record(beta, "translated", "objective.kl_weight")
    names = ("max_completion_length", "num_generations", "temperature", "epsilon", "epsilon_high", "entropy_coef")
    given.pass_on(*(f"trl.{name}" for name in names))
    for name, fate in GRPO_CHOICES.items():
        if chosen := given[f"trl.{name}"]:
            given.apply(fate, chosen)
    ledger.assume("objective.kl_weight", 0.0, "axolotl")
    ledger.assume("objective.max_new_tokens", 256, "axolotl")
    if functions := given["trl.reward_funcs"]:
        rewards = list(map(_reward, functions.value))
        if (weights := given["trl.reward_weights"]) and len(weights.value) != len(rewards):
            ledger.disagree("objective.rewards", functions, weights)
        elif weights:
            rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights.value, strict=True)]
        ledger.claim("objective.rewards", functions.giving(rewards))


def _reward(name: str) -> dict[str, Any]:
    is_model = "/" in name or "." not in name or Path(name).is_dir()
    return {"model": name} if is_model else {"function": ":".join(name.rsplit(".", 1))}
