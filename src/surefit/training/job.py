"""What a rank is asked to do."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from surefit.config import Config, load_config


@dataclass(frozen=True)
class Trial:
    """One side of `surefit verify`: nothing is random, and nothing is exported."""

    plain: bool  # with no packing, sliced loss or fused layers
    layers: int | None  # unless given, as many as one device holds


@dataclass(frozen=True)
class Job:
    config: Config
    trial: Trial | None = None

    def to_json(self) -> str:
        return json.dumps({"config": self.config.as_given(), "trial": self.trial and asdict(self.trial)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        return cls(load_config(values["config"]), values["trial"] and Trial(**values["trial"]))
