"""chrF, ROUGE and BLEU between generated answers and their references. Each score is from 0 to 100."""

import re
import unicodedata
from collections.abc import Sequence
from statistics import fmean

# Thai, Lao, Burmese, Khmer, kana and Han: scripts that put no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
ROUGES = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeL"}


class _UnicodeTokenizer:
    """Splits ASCII as ROUGE's default tokenizer does, but keeps the non-ASCII letters that the default drops."""

    def tokenize(self, text: str) -> list[str]:
        kept = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text.lower())
        return re.findall(rf"[{UNSPACED}]|[^ {UNSPACED}]+", kept)


def words_in(text: str) -> list[str]:
    """In a script with no spaces, each character counts as a word."""
    return re.findall(rf"[{UNSPACED}]|[^\W{UNSPACED}]+", text.casefold())


def chrf(answers: Sequence[str], references: Sequence[str]) -> list[float]:
    from sacrebleu.metrics.chrf import CHRF

    metric = CHRF()
    return [metric.sentence_score(one, [other]).score for one, other in zip(answers, references, strict=True)]


def rouge(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(list(ROUGES.values()), tokenizer=_UnicodeTokenizer())
    rouges = [scorer.score(reference, answer) for answer, reference in zip(answers, references, strict=True)]
    return {name: 100 * fmean(each[key].fmeasure for each in rouges) for name, key in ROUGES.items()}


def bleu(answers: Sequence[str], references: Sequence[str]) -> tuple[float, str]:
    """Return the corpus score, and sacrebleu's signature."""
    from sacrebleu.metrics.bleu import BLEU

    whole = "".join(references)
    metric = BLEU(tokenize="char" if len(re.findall(f"[{UNSPACED}]", whole)) > len(whole) / 4 else "13a", force=True)
    return metric.corpus_score(answers, [references]).score, str(metric.get_signature())
