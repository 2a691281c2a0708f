"""Exports the type of a user's callback."""

from surefit.launcher.run_job import Callback

__all__ = ["Callback"]
