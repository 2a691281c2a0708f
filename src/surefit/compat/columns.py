"""The value of `ignore` by which surefit reads no more of a row than another tool does."""

from collections.abc import Collection

from surefit.data.formats.detect import FALLBACK, OPTIONAL

ANY_OTHER = "*"
AROUND_QUESTION = ("input", "system", "tools", "history", "reasoning")


def unread_beside(format: str, read: Collection[str] = (), fields: Collection[str] = AROUND_QUESTION) -> list[str]:
    """Name the columns that would fill these fields of a format, less those that are `read`, and then all others."""
    tables = (OPTIONAL[format], FALLBACK.get(format, {}))
    usual = (name for field in fields for table in tables for name in table.get(field, ()))
    return [*dict.fromkeys(name for name in usual if name not in read), ANY_OTHER]
