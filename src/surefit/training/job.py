"""What a rank is asked to do."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from surefit.config import Config, load_config
from surefit.config.secrets import remember_secrets_in


@dataclass(frozen=True)
class Verification:
    """One side of `surefit verify`: nothing is random, and nothing is exported."""

    plain: bool  # with no packing, sliced loss or fused layers
    layers: int | None  # unless given, as many as one device holds


@dataclass(frozen=True)
class StageLookahead:
    """The check of a stage whose turn has not come."""

    is_next: bool  # it checks its own model in a moment
    starts_from_stage: bool  # one that has yet to run, whose own starting model stands in
    launched_ranks: int | None  # how many another launcher has started


@dataclass(frozen=True)
class Job:
    config: Config
    verification: Verification | None = None
    check_only: bool = False
    ahead: StageLookahead | None = None

    def with_remedy(self, values: dict[str, Any]) -> Self:
        return replace(self, config=self.config.with_values(train=self.config.train.with_values(**values)))

    def to_json(self) -> str:
        verification, ahead = (each and asdict(each) for each in (self.verification, self.ahead))
        return json.dumps([self.config.as_given(), verification, self.check_only, ahead])

    @classmethod
    def from_json(cls, text: str) -> Self:
        config, verification, check_only, ahead = json.loads(text)
        remember_secrets_in(config)  # a rank words its own diagnoses
        return cls(
            load_config(config),
            verification and Verification(**verification),
            check_only,
            ahead and StageLookahead(**ahead),
        )
