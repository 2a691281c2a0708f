"""Other tools' files, turned into our keys. Nothing below this package knows them."""

from surefit.compat.merging import take_in_files

__all__ = ["take_in_files"]
