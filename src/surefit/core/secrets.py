"""Finds passwords and keys in settings and in text, and masks them."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

MASK = "<secret>"
KINDS = ("", "vague", "key", "password")  # A name is of one of these kinds, in rising order of secrecy.
MIN_LENGTH = 6  # A shorter secret would match inside ordinary words.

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
SECRET_PATTERNS = [
    re.compile(r"://[^/\s:@]*:(?!\d+/)([^\s'\"]+)@"),
    re.compile(r"://([^/\s:@]+)@"),
    re.compile(r"(?i)[?&;][\w.-]*(?:key|token|secret|password|pwd|auth|sig|signature|credential)=([^&;\s'\"]+)"),
    re.compile(r"\bBearer ([\w.~+/=-]{8,})"),
    re.compile(r"\b((?:sk-|xox[a-z]-|glpat-|gh[pousr]_|github_pat_|gsk_|AIza)[\w-]{16,}|(?:hf_|AKIA)[A-Za-z0-9]{16,})"),
]

_remembered: set[str] = set()


def without_secrets(value: Any, on_secret: Callable[[str], None] = lambda secret: None, outer_kind: str = "") -> Any:
    """Return a copy in which each secret, known by the name of its key or by its form, is masked.

    `outer_kind` is the kind of secret that an outer key names. Each secret is passed to `on_secret`.
    """
    if isinstance(value, Mapping):
        kinds = {key: max(_kind_of(str(key), each), outer_kind, key=KINDS.index) for key, each in value.items()}
        return {key: without_secrets(each, on_secret, kinds[key]) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(each, on_secret, outer_kind) for each in value]
    if isinstance(value, str):
        value, whole = _mask_by_pattern(value, on_secret), value
        if not (outer_kind and whole) or (outer_kind == "vague" and not LOOKS_RANDOM.search(whole)):
            return value
        on_secret(whole)
        return MASK
    if outer_kind == "password" and type(value) is int:
        on_secret(str(value))
        return MASK
    return value


def remember_secrets(settings: Any) -> None:
    """Make `masked` hide these settings' secrets in any later text, such as a library's error."""

    def remember(secret: str) -> None:
        _remembered.update(each for each in (secret, unquote(secret)) if len(each) >= MIN_LENGTH and each != MASK)

    without_secrets(settings, remember)


def masked(text: str) -> str:
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, MASK)
        if len(secret) > 8 and "://" not in secret:
            text = _mask_truncated(text, secret)
    return _mask_by_pattern(text, lambda secret: None)


def _mask_truncated(text: str, secret: str) -> str:
    """Mask the start of a secret, since a message may truncate a long value."""
    if (at := text.find(secret[:8])) < 0:
        return text
    end = at + max(size for size in range(8, len(secret) + 1) if text.startswith(secret[:size], at))
    is_cut = text[end : end + 1] in ("", "\n", '"')
    return text[:at] + (MASK if is_cut else text[at:end]) + _mask_truncated(text[end:], secret)


def _mask_by_pattern(text: str, on_secret: Callable[[str], None]) -> str:
    def mask(match: re.Match[str]) -> str:
        on_secret(match[1])
        return match.string[match.start() : match.start(1)] + MASK + match.string[match.end(1) : match.end()]

    for pattern in SECRET_PATTERNS:
        text = pattern.sub(mask, text)
    return text


def _kind_of(key: str, value: Any) -> str:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())
    if not words or words[-1] in PLAIN_AFTER:
        return ""
    if any(map(PASSWORD_WORDS.search, words)) or words[-1] == "pass":
        return "password"
    pairs = zip(["", *words], words, strict=False)
    candidates = [word for before, word in pairs if not PLAIN_BEFORE.fullmatch(before)]
    if any(map(KEY_WORDS.search, [*candidates, "".join(words[-2:])])):
        return "key"
    if words == ["token"] or (words[-1] == "headers" and isinstance(value, Mapping)):  # HTTP clients use these.
        return "key"
    return "vague" if any(map(VAGUE_WORDS.search, candidates)) else ""
