"""axolotl's keys for the model, its tokens, its adapter and what is frozen."""

import re
from typing import Any

from surefit.compat.axolotl.keys import PLUGINS
from surefit.compat.key_reader import Given
from surefit.compat.key_rules import Unsupported

SHAPE_KEYS = (
    "lora_r",
    "lora_alpha",
    "lora_modules_to_save",
    "peft_use_dora",
    "peft_use_rslora",
    "peft_layers_to_transform",
)
OUTSIDE_BLOCKS = r"embed|lm_head|wte|wpe|shared"  # all other layers that LoRA takes are linear
TEXT_SIDE = r"\^?(model\.)?(language_model|lm_head)(\.\*|\.\+|\.)?"


def translate(given: Given) -> None:
    ledger, name = given.ledger, given.ledger.value("model.name")
    if (other := given["base_model_config"]) and ledger.is_overridden("model.name"):
        ledger.set_aside(other, "base_model is overridden")
    elif other and other.value.rstrip("/") != str(name).rstrip("/"):
        ledger.lacks(other, "a config.json from another model", "remove it, and set what differs under model_config")
    if given.value("tokenizer_config", name) != name:
        given.pass_on("tokenizer_config")
    settings = given.first("model_config", "overrides_of_model_config")
    for key, value in settings.value.items() if settings else ():
        if settings and value is not None:
            ledger.claim(f"model.config.{key}", settings.giving(value))
    if rope := given["rope_scaling"]:
        ledger.claim("model.config.rope_scaling", rope)
    given.pass_on(*(f"special_tokens.{role}_token" for role in ("bos", "eos", "pad", "unk")))
    given.pass_on("tokens", "special_tokens.additional_special_tokens")
    _adapter(given)
    _trainable(given)
    _plugins(given)


def _adapter(given: Given) -> None:
    ledger, adapter = given.ledger, given["adapter"]
    if not adapter:
        given.set_aside("no adapter is set", "lora", "peft")
        if nf4 := given.on("load_in_4bit"):  # which is refused, there as here
            ledger.claim("model.quantize", nf4.giving("nf4"))
        return
    if adapter.value.lower() not in ("lora", "qlora"):
        ledger.lacks(adapter, f"the {adapter.value} adapter", "use lora or qlora", "adapter.type")
    ledger.claim("adapter.type", adapter.giving("lora"))
    if adapter.value.lower() == "qlora":
        if (nf4 := given["load_in_4bit"]) and not nf4.value:
            ledger.disagree("model.quantize", adapter, nf4)
        ledger.claim("model.quantize", adapter.giving("nf4"))
    else:
        ledger.set_aside(given.on("load_in_4bit"), "axolotl loads 4-bit weights only under adapter: qlora", warns=True)
    if given["lora_model_dir"]:
        given.pass_on("lora_model_dir", "lora_dropout")
        given.set_aside("an adapter that is continued keeps its shape", "lora_", "peft_")
        return
    given.pass_on(*SHAPE_KEYS, "lora_dropout")
    lists = [claim for key in ("lora_target_modules", "lora_target_parameters") if (claim := given[key])]
    names: Any = [name for claim in lists for name in claim.value]
    if linear := given.on("lora_target_linear"):
        further = [name for name in names if re.search(f"{OUTSIDE_BLOCKS}|experts", name)]
        ledger.claim("adapter.targets", linear.giving(["all-linear", *further] if further else "all-linear"))
    elif names:
        ledger.claim("adapter.targets", lists[0].giving("all-linear" if names == ["all-linear"] else names))
    else:
        ledger.claim("adapter.targets", adapter.giving("peft-default"))


def _trainable(given: Given) -> None:
    """There a pattern matches a name's start, and a dot is a dot unless a plus follows."""
    ledger, unfrozen = given.ledger, given["unfrozen_parameters"]
    if not unfrozen:
        return
    patterns = unfrozen.value
    if all(re.fullmatch(TEXT_SIDE, each) for each in patterns) and len({"lm_head" in each for each in patterns}) == 2:
        ledger.set_aside(unfrozen, "only the text side of a model is trained")
    elif ledger.held("adapter.type"):
        ledger.lacks(
            unfrozen, "unfrozen weights beside an adapter", "use lora_modules_to_save or peft_layers_to_transform"
        )
    elif any(re.fullmatch(r".+\[\d*(:\d*)?\]\$?", each) for each in patterns):
        ledger.lacks(
            unfrozen, "freezing some rows of a weight", "remove the range, or use LoRA, which trains added tokens alone"
        )
    else:
        if any(".*" in each.rstrip("*$") for each in patterns):
            ledger.warn(f"{unfrozen}; as in axolotl, .* stands for dots there, and .+ for any text")
        ours = ["^" + re.sub(r"(?<!\\)\.(?!\+)", r"\\.", each.removeprefix("^")) for each in patterns]
        ledger.claim("model.trainable", unfrozen.giving(ours))


def _plugins(given: Given) -> None:
    plugins = given["plugins"]
    for number, path in enumerate(plugins.value if plugins else ()):
        assert plugins
        given.ledger.outcomes.pop((plugins.file, plugins.name), None)
        name = path.removeprefix("axolotl.integrations.").partition(".")[0]
        fate = PLUGINS.get(name) or Unsupported(f"the {name} plugin")
        given.apply(fate, plugins._replace(value=path, written=path, name=f"plugins.{number}"))
