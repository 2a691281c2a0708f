"""Records whether a run's steps have given the model anything to learn from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

from surefit.checkpoint.state import State, StoredTensor, TensorShard
from surefit.core.diagnoses import Diagnosis
from surefit.data.examples import Example, Pair, Scored

KEY_MODULUS = 1 << 63


@dataclass
class LearningSignal:
    """Checkpoints store these fields by name, so that a resumed run is judged from its first step."""

    full_steps: float = 0.0  # the sum of lr / optimizer.lr over the steps that had something to learn
    judged: int = 0  # how many pairs and scored rows the steps have held
    # This adds the keys of preferred answers and subtracts the others. It is 0 if all the preferences cancel out.
    balance: int = 0
    scores: list[float] = field(default_factory=list)  # the first two distinct scores
    place: str = ""  # where the first row is

    def record(self, examples: Sequence[Example], scores_are_binary: bool) -> None:
        self.judged += len(examples)
        self.place = self.place or str(examples[0].place)
        for example in examples:
            if isinstance(example, Pair):
                self.balance += example.sequences[0].key - example.rejected.key
            elif isinstance(example, Scored) and scores_are_binary:
                self.balance += example.plain.key * (1 if example.score else -1)
            elif isinstance(example, Scored) and example.score not in self.scores:
                self.scores = [*self.scores, example.score][:2]
        self.balance %= KEY_MODULUS

    def faults(self) -> list[Diagnosis]:
        """Detect data with no signal. The weights move even then, since Adam scales up rounding errors."""
        if not self.judged or self.balance or len(self.scores) > 1 or (self.scores and self.judged == 1):
            return []
        if self.scores:
            message = f"all {self.judged:,} rows that were trained on have the score {self.scores[0]:g}"
            hint = "look at the column that is read as the score, and at data.fields"
        else:
            message = "no answer that was trained on is preferred to another"
            hint = "the two sides of each pair are the same tokens, or every row is contradicted by another"
        return [Diagnosis("nothing-to-learn", message, at=self.place, help=hint)]

    def state(self) -> State[TensorShard]:
        return State(values=asdict(self))

    @classmethod
    def of(cls, state: State[StoredTensor]) -> Self:
        """A checkpoint of the first release has no such record, so its rows are assumed to have had a signal."""
        return cls(**state.values) if state.values else cls(balance=1)
