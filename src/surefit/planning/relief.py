"""What a run gives up when its device runs out of memory. Neither remedy changes the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surefit.data.microbatches import Budget
from surefit.events import Emit, Note
from surefit.models.exhaustion import out_of_memory
from surefit.models.model import Model


@dataclass
class Relief:
    model: Model
    budget: Budget
    may_recompute: bool  # the config leaves that to us
    in_place: bool  # ranks cannot: the others are in a collective, and an engine is halfway through its buckets
    emit: Emit

    def __call__(self, largest: Sequence[Any], saw: str) -> None:
        tokens = sum(item.tokens + self.budget.virtual_tokens for item in largest)
        at = f"a micro-batch of {tokens:,} tokens" + (f", {largest[0].place} alone" if len(largest) == 1 else "")
        diagnosis, base = out_of_memory(saw, at), self.model.base
        budget, recomputes = self.budget.tokens, self.model.recomputes
        if len(largest) > 1:
            budget = max(1, min(tokens, budget) // 2)
        elif self.may_recompute and base.supports_gradient_checkpointing and not recomputes:
            recomputes = True
        else:
            raise diagnosis
        diagnosis.remedy = {"micro_batch_tokens": budget} | ({"recompute": True} if recomputes else {})
        if not self.in_place:
            raise diagnosis
        self.emit(Note(f"out of memory in {at}; repeating it with {diagnosis.remedy_text}", warning=True))
        self.budget.tokens = budget
        if recomputes and not self.model.recomputes:
            self.model.recompute()
