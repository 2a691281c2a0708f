"""Starts the ranks, watches their progress from outside, and gives the verdict."""
