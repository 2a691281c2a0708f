"""Builds the `data.ignore` that keeps surefit from reading columns which another tool would not read."""

from collections.abc import Collection

from surefit.data.formats.detect import FALLBACK, OPTIONAL

ANY_OTHER = "*"
AROUND_QUESTION = ("input", "system", "tools", "history", "reasoning")


def ignored_columns(format: str, read: Collection[str] = (), fields: Collection[str] = AROUND_QUESTION) -> list[str]:
    """List the columns that would fill these fields of a format, except those that are `read`, and then `*`."""
    tables = (OPTIONAL[format], FALLBACK.get(format, {}))
    usual = (name for field in fields for rules in tables for name in rules.get(field, ()))
    return [*dict.fromkeys(name for name in usual if name not in read), ANY_OTHER]
