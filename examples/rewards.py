"""A reward function gets a list for each of the rows' columns, beside the prompts and the completions."""

from difflib import SequenceMatcher


def likeness(completions: list[str], output: list[str], **_: object) -> list[float]:
    return [SequenceMatcher(None, answer, wanted).ratio() for answer, wanted in zip(completions, output, strict=True)]
