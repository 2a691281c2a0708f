"""Lets the Python program that called `surefit.train` stop the run, and score answers with a function of its own.

Rank 0 is another process on the same machine, so the two exchange files in a private folder. No code is sent.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, ScoresWanted
from surefit.core.liveness import liveness
from surefit.evaluation.custom_score import Case, ScoreCases

CASES_AT_ONCE = 32  # The watchdog sees progress after each such request.
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Caller:
    folder: Path

    def ask_to_finish(self) -> None:
        (self.folder / "finish").touch()

    @property
    def wants_finish(self) -> bool:
        return (self.folder / "finish").exists()

    def scores(self, cases: Sequence[Case], emit: Emit) -> list[float]:
        """Rank 0 calls this, and waits for `reply`."""
        request, reply, scores = self.folder / "request.json", self.folder / "reply.json", []
        for start in range(0, len(cases), CASES_AT_ONCE):
            reply.unlink(missing_ok=True)
            request.write_text(json.dumps(cases[start : start + CASES_AT_ONCE], default=str), encoding="utf-8")
            emit(ScoresWanted())
            while not reply.exists():
                time.sleep(POLL_SECONDS)
            if isinstance(found := json.loads(reply.read_bytes()), dict):
                raise Diagnosis(**found)
            scores += found
            liveness.tick()
        return scores

    def reply(self, score: ScoreCases) -> None:
        try:
            text = json.dumps(score(json.loads((self.folder / "request.json").read_bytes())))
        except Diagnosis as diagnosis:
            text = json.dumps(diagnosis.fields())
        (partial := self.folder / "reply.partial").write_text(text, encoding="utf-8")
        partial.replace(self.folder / "reply.json")
