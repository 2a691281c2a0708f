"""Records where a run stands. Checkpoints hold these fields by name, so the names must not change."""

from dataclasses import dataclass


@dataclass
class TrainState:
    step: int = 0
    opening_loss: float = 0.0  # the training loss of step 1
    evaluated: int | None = None  # the step of the latest evaluation
    first_loss: float | None = None  # the held-out loss before training
    last_loss: float | None = None
    best_loss: float | None = None  # the held-out loss of the best step after step 0
    best_score: float | None = None  # its score, if that chooses the best step; the loss then only breaks ties
    best_step: int | None = None
    since_best: int = 0  # how many evaluations have not beaten it

    def note_step(self, loss: float) -> None:
        self.step += 1
        if self.step == 1:
            self.opening_loss = loss

    def note_evaluation(self, loss: float, score: float | None = None) -> None:
        self.evaluated, self.last_loss = self.step, loss
        if self.step == 0:
            self.first_loss = loss
        elif self.best_loss is None or (score or 0, -loss) > (self.best_score or 0, -self.best_loss):
            self.best_loss, self.best_score, self.best_step, self.since_best = loss, score, self.step, 0
        else:
            self.since_best += 1

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.since_best >= patience

    def to_export(self, keep_best: bool) -> tuple[int, float | None]:
        """Return the step whose model is exported, and its held-out loss."""
        return (self.best_step, self.best_loss) if keep_best and self.best_step else (self.step, self.last_loss)
