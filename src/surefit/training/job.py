"""A job is what a supervisor asks its ranks to do."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from surefit.config import Config, load_config
from surefit.config.secrets import remember_secrets_in


@dataclass(frozen=True)
class Verification:
    """Marks one of the two runs of `surefit verify`, in which nothing is random and nothing is exported."""

    plain: bool  # It turns off packing, the sliced loss and fused layers.
    layers: int | None  # None keeps as many layers as one device can hold.


@dataclass(frozen=True)
class StageLookahead:
    """Asks for the check of a later stage, before the earlier ones have run."""

    is_next: bool  # The stage is about to run, and will check its model then.
    starts_from_stage: bool  # It starts from a stage that has not run, whose starting model stands in.
    launched_ranks: int | None  # Another launcher has started this many ranks.


@dataclass(frozen=True)
class Job:
    config: Config
    verification: Verification | None = None
    check_only: bool = False
    lookahead: StageLookahead | None = None
    caller_folder: str | None = None  # A Python program that has callbacks or a score listens there.

    def with_remedy(self, values: dict[str, Any]) -> Self:
        return replace(self, config=self.config.with_values(train=self.config.train.with_values(**values)))

    def to_json(self) -> str:
        verification, lookahead = (each and asdict(each) for each in (self.verification, self.lookahead))
        return json.dumps([self.config.as_given(), verification, self.check_only, lookahead, self.caller_folder])

    @classmethod
    def from_json(cls, text: str) -> Self:
        config, verification, check_only, lookahead, caller_folder = json.loads(text)
        remember_secrets_in(config)  # A rank writes its own diagnoses, and must mask these too.
        verification = verification and Verification(**verification)
        lookahead = lookahead and StageLookahead(**lookahead)
        return cls(load_config(config), verification, check_only, lookahead, caller_folder)
