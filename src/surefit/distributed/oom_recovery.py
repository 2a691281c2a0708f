"""What a run gives up when its device or its host runs out of memory. Neither remedy changes the result."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from surefit.core.events import Emit, Note
from surefit.core.liveness import liveness
from surefit.data.microbatches import Budget
from surefit.models.model import Model
from surefit.models.out_of_memory import out_of_memory


@dataclass
class OOMRecovery:
    model: Model
    budget: Budget
    may_recompute: bool  # the config leaves that to us
    in_place: bool  # ranks cannot: the others are in a collective, and an engine is halfway through its buckets
    emit: Emit

    def __call__(self, largest: Sequence[Any], saw: str) -> None:
        diagnosis = out_of_memory(saw, self._described(largest))
        diagnosis.remedy = remedy = self._remedy(largest)
        if not remedy or not self.in_place:
            raise diagnosis
        self.emit(Note(f"out of memory in {diagnosis.at}; repeating it with {diagnosis.remedy_text}", warning=True))
        self.budget.tokens = remedy["micro_batch_tokens"]
        if remedy.get("recompute") and not self.model.recomputes:
            self.model.recompute()

    @contextmanager
    def announced(self, largest: Sequence[Any]) -> Iterator[None]:
        # A GPU's activations are not in the host's memory, and a reward function's memory does not follow the cut.
        if self.model.hardware.device.type != "cuda" and hasattr(largest[0], "place"):
            liveness.relief = json.dumps({"at": self._described(largest), "remedy": self._remedy(largest)})
            liveness.on_move()
        try:
            yield
        finally:
            liveness.relief = ""
            liveness.on_move()

    def _tokens(self, batch: Sequence[Any]) -> int:
        return sum(item.tokens + self.budget.virtual_tokens for item in batch)

    def _described(self, batch: Sequence[Any]) -> str:
        alone = f", {batch[0].place} alone" if len(batch) == 1 else ""
        return f"a micro-batch of {self._tokens(batch):,} tokens{alone}"

    def _remedy(self, largest: Sequence[Any]) -> dict[str, Any]:
        """Return the values under `train` with which that work would need less, or none if nothing helps."""
        budget, recomputes = self.budget.tokens, self.model.recomputes
        if len(largest) > 1 and budget > 1:
            budget = max(1, min(self._tokens(largest), budget) // 2)
        elif self.may_recompute and self.model.base.supports_gradient_checkpointing and not recomputes:
            recomputes = True
        else:
            return {}
        return {"micro_batch_tokens": budget} | ({"recompute": True} if recomputes else {})
