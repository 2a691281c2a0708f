"""The value of `ignore` by which surefit reads no more of a row than another tool does."""

from collections.abc import Collection

from surefit.data.formats import OPTIONAL

ANY_OTHER = "*"
CORE_FIELDS = ("source", "target")  # optional only in that they may lie within another column


def unread_beside(format: str, read: Collection[str] = ()) -> list[str]:
    """List by name the optional columns of a format, less those that are `read`, and then all that nothing reads."""
    usual = (name for field, names in OPTIONAL[format].items() if field not in CORE_FIELDS for name in names)
    return [*dict.fromkeys(name for name in usual if name not in read), ANY_OTHER]
