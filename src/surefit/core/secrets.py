"""Finds passwords and keys in settings and in text, and masks them."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

MASK = "<secret>"
KINDS = ("", "vague", "key", "password")  # of names, from the least secret
SHORTEST_SOUGHT = 6  # a shorter secret would be found in ordinary words

PASSWORD_WORDS = re.compile(r"(password|passwd|passphrase|passcode|secret|credential)s?$|^(pwd|creds)$")
KEY_WORDS = re.compile(
    r"(api|access|auth|private|license)(key|token)s?$|^(jwt|auth|authorization|bearer|cookies?|dsn|webhook)$"
)
# These also name ordinary settings, as in `required_keys` and `close_token`, so the value must look random as well.
VAGUE_WORDS = re.compile(r"^(keys?|token|pass|pat|headers|sig|signature)$")
LOOKS_RANDOM = re.compile(r"(?=[\w+/=.-]*\d)[\w+/=.-]{6}|[A-Za-z]{16}")
# With one of these, a name stands for a column, a word of the vocabulary, or the place where a secret is kept.
PLAIN_BEFORE = re.compile(
    r"answer|column|field|label|target|reference|solution|gold|prompt|text|input|output|score|sort|json|result|content"
    r"|question|eos|eot|cls|mask|bos|pad|unk|sep|stop|start|end|think|special|yes|no|function|method"
)
PLAIN_AFTER = {"file", "path", "env", "var", "name", "column", "field", "type", "mode", "words", "phrases", "rate"}
# The first group of each is the secret.
IN_TEXT = [
    re.compile(r"://[^/\s:@]*:(?!\d+/)([^\s'\"]+)@"),
    re.compile(r"://([^/\s:@]+)@"),
    re.compile(r"(?i)[?&;][\w.-]*(?:key|token|secret|password|pwd|auth|sig|signature|credential)=([^&;\s'\"]+)"),
    re.compile(r"\bBearer ([\w.~+/=-]{8,})"),
    re.compile(r"\b((?:sk-|xox[a-z]-|glpat-|gh[pousr]_|github_pat_|gsk_|AIza)[\w-]{16,}|(?:hf_|AKIA)[A-Za-z0-9]{16,})"),
]

_remembered: set[str] = set()


def without_secrets(value: Any, found: Callable[[str], None] = lambda secret: None, under: str = "") -> Any:
    """Return a copy in which each secret, known by the name of its key or by its form, is masked.

    `under` is the kind of secret that an enclosing key names. Each secret is passed to `found`.
    """
    if isinstance(value, Mapping):
        kinds = {key: max(_kind_of(str(key), each), under, key=KINDS.index) for key, each in value.items()}
        return {key: without_secrets(each, found, kinds[key]) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(each, found, under) for each in value]
    if isinstance(value, str):
        value, whole = _masked_by_form(value, found), value
        if not (under and whole) or (under == "vague" and not LOOKS_RANDOM.search(whole)):
            return value
        found(whole)
        return MASK
    if under == "password" and type(value) is int:
        found(str(value))
        return MASK
    return value


def remember_secrets(settings: Any) -> None:
    """From now on, `masked` hides these settings' secrets in any text of this process, such as a library's error."""

    def remember(secret: str) -> None:
        _remembered.update(each for each in (secret, unquote(secret)) if len(each) >= SHORTEST_SOUGHT and each != MASK)

    without_secrets(settings, remember)


def masked(text: str) -> str:
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, MASK)
        if len(secret) > 8 and "://" not in secret:
            text = _masked_where_cut(text, secret)
    return _masked_by_form(text, lambda secret: None)


def _masked_where_cut(text: str, secret: str) -> str:
    """A message may quote only the start of a long value."""
    if (at := text.find(secret[:8])) < 0:
        return text
    end = at + max(size for size in range(8, len(secret) + 1) if text.startswith(secret[:size], at))
    is_cut = text[end : end + 1] in ("", "\n", '"')
    return text[:at] + (MASK if is_cut else text[at:end]) + _masked_where_cut(text[end:], secret)


def _masked_by_form(text: str, found: Callable[[str], None]) -> str:
    def mask(match: re.Match[str]) -> str:
        found(match[1])
        return match.string[match.start() : match.start(1)] + MASK + match.string[match.end(1) : match.end()]

    for pattern in IN_TEXT:
        text = pattern.sub(mask, text)
    return text


def _kind_of(key: str, value: Any) -> str:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())
    if not words or words[-1] in PLAIN_AFTER:
        return ""
    if any(map(PASSWORD_WORDS.search, words)) or words[-1] == "pass":
        return "password"
    pairs = zip(["", *words], words, strict=False)
    telling = [word for before, word in pairs if not PLAIN_BEFORE.fullmatch(before)]
    if any(map(KEY_WORDS.search, [*telling, "".join(words[-2:])])):
        return "key"
    if words == ["token"] or (words[-1] == "headers" and isinstance(value, Mapping)):  # as HTTP clients take them
        return "key"
    return "vague" if any(map(VAGUE_WORDS.search, telling)) else ""
