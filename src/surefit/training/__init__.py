"""Builds a run from its config, and runs it."""
