"""Exact match, BLEU and ROUGE between generated answers and their references. Each score is from 0 to 100."""

import re
import unicodedata
from statistics import fmean

from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics.bleu import BLEU

# Thai, Lao, Burmese, Khmer, kana and Han: scripts that put no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
ROUGES = {"ROUGE-1": "rouge1", "ROUGE-2": "rouge2", "ROUGE-L": "rougeL"}


class _UnicodeTokenizer:
    """Splits ASCII as ROUGE's default tokenizer does, but keeps the non-ASCII letters that the default drops."""

    def tokenize(self, text: str) -> list[str]:
        kept = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text.lower())
        return re.findall(rf"[{UNSPACED}]|[^ {UNSPACED}]+", kept)


def similarity(answers: list[str], references: list[str]) -> tuple[dict[str, float], str]:
    """Return the scores by name, and sacrebleu's signature."""
    whole, pairs = "".join(references), list(zip(answers, references, strict=True))
    bleu = BLEU(tokenize="char" if len(re.findall(f"[{UNSPACED}]", whole)) > len(whole) / 4 else "13a", force=True)
    scorer = RougeScorer(list(ROUGES.values()), tokenizer=_UnicodeTokenizer())
    rouges = [scorer.score(reference, answer) for answer, reference in pairs]
    scores = {"exact match": 100 * fmean(answer == reference for answer, reference in pairs)}
    scores["BLEU"] = bleu.corpus_score(answers, [references]).score
    scores |= {name: 100 * fmean(each[key].fmeasure for each in rouges) for name, key in ROUGES.items()}
    return scores, str(bleu.get_signature())
