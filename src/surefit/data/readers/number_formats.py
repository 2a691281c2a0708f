"""Writes a spreadsheet's number as its format shows it, with the point and the comma that the format's code has."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

FIXED_POINT = re.compile(r"0+(\.0+)?%?")
PARTS = re.compile(
    r"""
    "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^]-]*)[^]]*]
    | (?P<digits>[#0?](?:[#0?,]*[#0?])?(?:\.[#0?]+)?)
    | [_*]. | \[(?:black|blue|cyan|green|magenta|red|white|yellow|color\ ?\d+)]  # padding and colour
    | (?P<literal>[-+()%\s$¢£¥\u20a0-\u20cf]) | (?P<section>;) | (?P<unknown>.)
    """,
    re.VERBOSE | re.IGNORECASE,
)


def shown_number(value: Decimal, format: str) -> str | None:
    """Return None for a format that is not understood, such as a fraction's."""
    if format.lower() in ("general", "@"):
        return f"{value:f}"
    sections: list[list[re.Match[str]]] = [[]]  # for positive numbers, negative numbers and zero
    for part in PARTS.finditer(format):
        if part["section"]:
            sections.append([])
        else:
            sections[-1].append(part)
    at = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    parts = sections[at]
    if any(part["unknown"] for part in parts) or sum(bool(part["digits"]) for part in parts) > 1:
        return None
    size = abs(value) * (100 if any(part["literal"] == "%" for part in parts) else 1)
    texts = (
        _digits(size, part["digits"]) if part["digits"] else part[part.lastgroup] for part in parts if part.lastgroup
    )
    text = "".join(texts).strip()
    return "-" * (value < 0 and at == 0) + text


def _digits(size: Decimal, code: str) -> str:
    whole_code, _, places = code.partition(".")
    rounded = size.quantize(Decimal(10) ** -len(places), ROUND_HALF_UP, Context(prec=400))
    whole, _, fraction = f"{rounded:{',' * (',' in whole_code)}f}".partition(".")
    whole, fraction = whole.lstrip("0").zfill(whole_code.count("0")), fraction.rstrip("0").ljust(places.count("0"), "0")
    return f"{whole}.{fraction}" if fraction else whole
