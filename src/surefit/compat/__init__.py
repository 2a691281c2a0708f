"""Translates the config files of axolotl, DeepSpeed, accelerate and ChatLLaMA. No lower package knows their keys."""

from surefit.compat.convert import OURS, Converted, convert, read, tool_of

__all__ = ["OURS", "Converted", "convert", "read", "tool_of"]
