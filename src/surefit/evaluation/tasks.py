"""A task says how answers are scored: as labels, as JSON, or as free text. It is chosen from the references."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from surefit.data.examples import Example
from surefit.data.labels import are_labels, folded
from surefit.evaluation import text_metrics
from surefit.evaluation.custom_score import ScoreCases

NO_LABEL = "(no label)"
LEAST_JSON_SHARE = 0.9
AROUND_JSON = re.compile(r"\A(```(json)?\n|<tool_call>)|(\n```|</tool_call>)\Z")
SHORT_WORDS = 3  # Answers of up to this many words are right or wrong, and BLEU would find no 4-gram in them.


class Question(NamedTuple):
    prompt: Example
    text: str  # the prompt as the user wrote it
    reference: str | None
    row: dict[str, Any]


def final_answer(text: str) -> str:
    """Return what follows any reasoning."""
    return text.rpartition("</think>")[2].strip()


class Task(ABC):
    name: str
    metric: str  # the mean of `score_each`
    decides = True  # whether the verdict goes by that metric, and not by the objective's own

    def __init__(self, questions: Sequence[Question]) -> None:
        self.questions = questions
        self.references = [final_answer(each.reference or "") for each in questions]

    @abstractmethod
    def score_each(self, answers: Sequence[str]) -> list[float]:
        """Return a score for each question's answer. Higher is better."""

    def further_scores(self, answers: Sequence[str]) -> dict[str, float]:
        return {}

    def details(self, answers: Sequence[str]) -> dict[str, Any]:
        """Return tables that break the score down, as JSON values."""
        return {}

    def commonest_answer_scores(self) -> list[float]:
        """Score always giving the commonest reference, which a model must beat to be called better."""
        return self.score_each([Counter(self.references).most_common(1)[0][0]] * len(self.references))

    def _exact_match(self, answers: Sequence[str]) -> list[float]:
        return [100.0 * (final_answer(one) == other) for one, other in zip(answers, self.references, strict=True)]


class Labels(Task):
    name, metric = "labels", "accuracy"

    def __init__(self, questions: Sequence[Question], known: Collection[str] = ()) -> None:
        super().__init__(questions)
        self._counts = Counter(self.references)
        self._labels = dict.fromkeys([*dict(self._counts.most_common()), *map(str.strip, known)])
        self._by_folded = {folded(label): label for label in reversed(self._labels)}

    def score_each(self, answers: Sequence[str]) -> list[float]:
        return [100.0 * (one == other) for one, other in zip(map(self._label, answers), self.references, strict=True)]

    def further_scores(self, answers: Sequence[str]) -> dict[str, float]:
        classes = self.details(answers)["classes"].values()
        return {"macro F1": fmean(each["F1"] for each in classes if each["rows"])}

    def details(self, answers: Sequence[str]) -> dict[str, Any]:
        predicted = list(map(self._label, answers))
        pairs, given = Counter(zip(self.references, predicted, strict=True)), Counter(predicted)
        classes = {}
        for label in (label for label in self._labels if self._counts[label] or given[label]):
            right, rows = 100 * pairs[label, label], self._counts[label]
            shares = {"precision": right / (given[label] or 1), "recall": right / (rows or 1)}
            classes[label] = {
                "rows": rows,
                "predicted": given[label],
                **shares,
                "F1": 2 * right / (rows + given[label]),
            }
        confusion: dict[str, dict[str, int]] = {label: {} for label in classes if self._counts[label]}
        for (reference, label), count in pairs.items():
            confusion[reference][label] = count
        return {"classes": classes, "confusion": confusion}

    def _label(self, answer: str) -> str:
        """`Billing.` counts as `billing`, so that a model that has not yet learned the spelling is judged fairly."""
        text = final_answer(answer)
        return text if text in self._labels else self._by_folded.get(folded(text), NO_LABEL)


class Json(Task):
    name, metric = "json", "field accuracy"

    def score_each(self, answers: Sequence[str]) -> list[float]:
        return [100 * fmean(fields.values()) for fields in self._compared(answers)]

    def further_scores(self, answers: Sequence[str]) -> dict[str, float]:
        valid = fmean(_fields_in(final_answer(answer)) is not None for answer in answers)
        return {"valid JSON": 100 * valid, "exact match": 100 * fmean(each == 100 for each in self.score_each(answers))}

    def details(self, answers: Sequence[str]) -> dict[str, Any]:
        rows, right = Counter[str](), Counter[str]()
        for fields in self._compared(answers):
            rows.update(fields.keys())
            right.update(name for name, is_right in fields.items() if is_right)
        return {"fields": {name: {"rows": n, "accuracy": 100 * right[name] / n} for name, n in rows.most_common()}}

    def _compared(self, answers: Sequence[str]) -> Iterator[dict[str, bool]]:
        """Yield whether each field is right. One that the reference does not have is wrong."""
        for answer, reference in zip(map(final_answer, answers), self.references, strict=True):
            if (expected := _fields_in(reference)) is None:
                yield {"(not JSON)": answer == reference}
                continue
            given = _fields_in(answer) or {}
            yield {name: given.get(name) == expected.get(name) for name in expected | given}


def _fields_in(text: str) -> dict[str, str] | None:
    """Map each dotted path of a JSON object or list to its value in one spelling, or return None for any other text."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    def leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and value:
            yield from (leaf for key, each in value.items() for leaf in leaves(each, f"{path}.{key}" if path else key))
        else:
            yield path or "(whole)", json.dumps(value, sort_keys=True)

    try:
        found = json.loads(AROUND_JSON.sub("", text), parse_float=number)
        return dict(leaves(found, "")) if isinstance(found, dict | list) else None
    except (ValueError, RecursionError):
        return None


class Text(Task):
    name = "text"

    def __init__(self, questions: Sequence[Question]) -> None:
        super().__init__(questions)
        self.decides = self._is_short = median(len(text_metrics.words_in(t)) for t in self.references) <= SHORT_WORDS
        self.metric = "exact match" if self._is_short else "chrF"

    def score_each(self, answers: Sequence[str]) -> list[float]:
        return self._exact_match(answers) if self._is_short else self._chrf(answers)

    def further_scores(self, answers: Sequence[str]) -> dict[str, float]:
        if self._is_short:
            has_words = any(each.isalpha() for reference in self.references for each in reference)
            return {"chrF": fmean(self._chrf(answers))} if has_words else {}  # 120 is no nearer to 12 than 13 is
        final = list(map(final_answer, answers))
        scores = text_metrics.rouge(final, self.references) | {"BLEU": text_metrics.bleu(final, self.references)[0]}
        return scores | {"exact match": fmean(self._exact_match(answers))}

    def details(self, answers: Sequence[str]) -> dict[str, Any]:
        return {} if self._is_short else {"bleu": text_metrics.bleu(answers, self.references)[1]}

    def _chrf(self, answers: Sequence[str]) -> list[float]:
        return text_metrics.chrf(list(map(final_answer, answers)), self.references)


def task_name(references: Sequence[str], labels: Collection[str]) -> str:
    """`labels` are those of the training rows, if their answers are labels."""
    final = list(map(final_answer, references))
    if sum(_fields_in(text) is not None for text in final) >= LEAST_JSON_SHARE * len(final):
        return "json"
    return "labels" if labels or are_labels(Counter(final)) else "text"


class Custom(Task):
    name, metric = "custom", "score"

    def __init__(self, questions: Sequence[Question], score: ScoreCases) -> None:
        super().__init__(questions)
        self._score = score

    def commonest_answer_scores(self) -> list[float]:
        """A function that gives a fixed answer the same score on every row judges only its form, so it sets no bar."""
        scores = super().commonest_answer_scores() if are_labels(Counter(self.references)) else []
        return scores if len(set(scores)) > 1 else []

    def score_each(self, answers: Sequence[str]) -> list[float]:
        cases = [
            {"answer": answer, "reference": reference, "prompt": text, "row": row, "place": str(prompt.place)}
            for answer, (prompt, text, reference, row) in zip(answers, self.questions, strict=True)
        ]
        return self._score(cases)
