"""What a rank is asked to do."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from surefit.config import Config, load_config
from surefit.config.secrets import remember_secrets_in


@dataclass(frozen=True)
class Trial:
    """One side of `surefit verify`: nothing is random, and nothing is exported."""

    plain: bool  # with no packing, sliced loss or fused layers
    layers: int | None  # unless given, as many as one device holds


@dataclass(frozen=True)
class Job:
    config: Config
    trial: Trial | None = None
    check_only: bool = False

    def to_json(self) -> str:
        return json.dumps([self.config.as_given(), self.trial and asdict(self.trial), self.check_only])

    @classmethod
    def from_json(cls, text: str) -> Self:
        config, trial, check_only = json.loads(text)
        remember_secrets_in(config)  # a rank words its own diagnoses
        return cls(load_config(config), trial and Trial(**trial), check_only)
