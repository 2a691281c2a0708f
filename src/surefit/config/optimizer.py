"""The keys of the optimizer and of its schedule."""

from typing import Any, Literal

from pydantic import model_validator

from surefit.config.sections import Auto, Conflicts, Fraction, NotNegative, Pattern, Positive, Section, Share
from surefit.config.spans import Span

DECAY_KEYS = ("decay_steps", "decay_end", "min_lr_ratio")


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw_8bit", "adafactor", "sgd"] = "adamw"
    paged: bool = False
    lr: Auto | Positive = "auto"
    lr_factors: dict[Pattern, Positive] = {}
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_steps: Span = 0
    warmup_shape: Literal["linear", "quadratic", "log"] = "linear"
    warmup_from: Share = 0.0
    decay_steps: Span | None = None
    decay_end: Span | None = None
    min_lr_ratio: Share = 0.0
    weight_decay: NotNegative = 0.0
    clip: NotNegative = 1.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    momentum: Fraction = 0.0

    @model_validator(mode="before")
    @classmethod
    def _null_clip_is_off(cls, values: Any) -> Any:
        return values | {"clip": 0} if isinstance(values, dict) and values.get("clip", 0) is None else values

    def conflicts(self) -> Conflicts:
        of_adam = ["betas", "eps", "paged"]
        foreign = {"adafactor": [*of_adam, "momentum"], "sgd": of_adam}.get(self.name, ["momentum"])
        yield from ((key, f"{self.name} does not use {key}") for key in foreign if self._changed(key))
        for key in DECAY_KEYS if self.schedule == "constant" else ():
            if self._changed(key):
                yield key, f"a constant schedule does not use {key}"

    @property
    def by_bitsandbytes(self) -> bool:
        return self.name == "adamw_8bit" or self.paged

    def at_full_rate(self) -> "OptimizerConfig":
        plain = {key: type(self).model_fields[key].default for key in (*DECAY_KEYS, "warmup_steps")}
        return self.with_values(schedule="constant", **plain)
