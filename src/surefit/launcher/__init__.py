"""Starts the ranks, watches their progress from outside, and decides why a run has ended."""
