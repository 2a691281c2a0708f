"""Finds the tokens that end an answer or a tool call in a chat template, and those that appear inside an answer."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from surefit.data.tokenization.chat_template import (
    ANSWER,
    CALL,
    CALLING,
    QUESTION,
    RESULT,
    THOUGHT,
    ChatTemplate,
    common_prefix_length,
)


@dataclass(frozen=True)
class StopTokens:
    tokens: list[str]  # each ends a whole answer
    inner: frozenset[str]  # these appear inside an answer, so generation must go on after them
    after_text: str  # what closes an answer that the template leaves open
    after_call: str

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.tokens, key=len, reverse=True))))


@lru_cache(maxsize=64)
def stops_of(template: ChatTemplate) -> StopTokens:
    eos, inner = template.tokenizer.eos_token, _inner_tokens(template)
    last, replied = (template.added_token.findall(tail) for tail in template.tails)
    if last and inner.issuperset(last):
        inner.remove(last[0])  # no other token could end an answer
    closers = [token for tail in (last, replied) for token in [each for each in tail if each not in inner][:1]]
    asked = template.added_token.findall(template.probe([QUESTION], prompt=True).partition("probe-question")[2])
    always = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(last, replied, strict=False))]
    # If one token closes every turn or the whole text, any token before it closes only a part of the answer.
    closers = [token for token in (eos, *asked[:1]) if token in always and token not in inner][:1] or closers
    # A template that closes no turn has its model stop at the token that opens the next one.
    after_text = closers[0] if last else _next_token(template, template.tails[0], template.tails[1], inner) or eos
    alone, answered = (
        template.probe_calls(turns, prompt).rpartition("probe-x")[2].partition("probe-result")[0]
        for turns, prompt in (([QUESTION, CALLING], False), ([QUESTION, CALLING, RESULT], True))
    )
    written, hand_over = template.added_token.findall(alone), ""
    if not last:
        hand_over = _next_token(template, alone, answered, inner)
    elif written and {*closers, eos}.isdisjoint(written) and alone.rstrip().endswith(written[-1]):
        hand_over = "" if written[-1] in inner else written[-1]
    tokens = [*closers, after_text.strip(), hand_over.strip(), *[eos] * (eos not in inner)]
    tokens = list(dict.fromkeys(filter(None, tokens)))
    return StopTokens(tokens, frozenset(inner - {*tokens}), after_text, hand_over or after_text)


def builtin_stops(tokenizer: Any) -> list[StopTokens]:
    """Return the stop tokens of the templates that the tokenizer came with, without tools and with them."""
    template = ChatTemplate.of(tokenizer)
    can_answer = template and all(each.probe([QUESTION, ANSWER, QUESTION]) for each in (template, template.for_tools))
    return [stops_of(template), stops_of(template.for_tools)] if template and can_answer else []


def _inner_tokens(template: ChatTemplate) -> set[str]:
    """Return the added tokens that appear before the last words of an answer with reasoning, text or calls."""
    second = CALL | {"id": "call00001"}
    calling = [CALLING | THOUGHT, CALLING | ANSWER, CALLING | {"tool_calls": [CALL, second]}]
    texts = [(template.probe([QUESTION], prompt=True), template.probe([QUESTION, ANSWER | THOUGHT]))]
    prompt = template.probe_calls([QUESTION], prompt=True)
    texts += [(prompt, template.probe_calls([QUESTION, turn])) for turn in calling]
    inner = set()
    for prompt, text in texts:
        prompt, text = (each.rpartition("probe-question")[2] for each in (prompt, text))
        start, end = common_prefix_length(prompt, text), text.rfind("probe-")
        inner |= {found[0] for found in template.added_token.finditer(text, 0, max(0, end)) if found.end() > start}
    return inner


def _next_token(template: ChatTemplate, alone: str, followed: str, inner: set[str]) -> str:
    """Return the added token that comes straight after a turn once another follows, with any space before it."""
    rest = followed.removeprefix(alone.rstrip())
    found = template.added_token.search(rest)
    return rest[: found.end()] if found and found[0] not in inner and not rest[: found.start()].strip() else ""
