"""Other tools' files, turned into our keys. Nothing below this package knows them."""

from surefit.compat.convert import OURS, Converted, convert, read, tool_of

__all__ = ["OURS", "Converted", "convert", "read", "tool_of"]
