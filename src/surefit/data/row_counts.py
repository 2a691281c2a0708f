"""Counts what happened to a source's rows, so that nothing is cut or left out unseen."""

from dataclasses import dataclass, field

ROWS_NAMED = 10  # of those that are unusable
# Why a row gives no example. It has one of these fates at most.
LOST = {
    "answer_too_long": "too long",
    "no_answer": "too long",
    "too_long": "too long",
    "unusable": "unusable",
    "alike": "no preference",
}
FATES = {
    "truncated": "truncated to data.max_length {limit}",
    "split": "split into pieces of data.max_length {limit}",
    "answers_left_out": "that keep only the whole answers that lie within data.max_length {limit}",
    "answer_too_long": "dropped, because no answer ends within data.max_length {limit} (they need up to {longest})",
    "no_answer": "dropped, because no supervised token lies within data.max_length {limit} (they need up to {longest})",
    "too_long": "dropped as longer than data.max_length {limit} (data.overlong is drop)",
    "unusable": "dropped as unusable (data.bad_rows is drop)",
    "alike": "dropped, because the chosen and the rejected answer are the same tokens, and so hold no preference",
    "no_prompt": "with no prompt before their answers (if a column holds it, name that in data.fields)",
    "repeats_prompt": "with answers that both begin with the prompt, which then stands twice",
    "answer_left_out": "that end in an assistant's turn, which is left off the prompt",
    "spelled_out": "with tools or reasoning that the chat template has no place for, written into the turns' text",
    "by_answer": "that became an example for each answer, since the chat template rewrites earlier answers",
}


@dataclass
class Tally:
    rows: int = 0
    examples: int = 0
    longest: int = 0  # tokens, before truncation
    supervised: int = 0  # tokens, after truncation
    cut: int = 0  # tokens that truncation took, with those of the rows that it emptied
    cut_supervised: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, list[str]] = field(default_factory=dict)

    def count(self, fate: str, place: str) -> None:
        self.counts[fate] = self.counts.get(fate, 0) + 1
        if self.counts[fate] <= (ROWS_NAMED if fate == "unusable" else 1):
            self.firsts.setdefault(fate, []).append(place)

    @property
    def lost(self) -> int:
        return sum(self.lost_by_reason.values())

    @property
    def lost_by_reason(self) -> dict[str, int]:
        return {LOST[fate]: count for fate, count in self.counts.items() if fate in LOST}

    def warnings(self, limit: int) -> list[str]:
        lengths = {"limit": limit, "longest": self.longest}
        return [
            f"{count:,} of {self.rows:,} rows {FATES[fate].format(**lengths)}; the first is "
            + "\n  also ".join(self.firsts[fate])
            for fate, count in self.counts.items()
        ]
