"""Atomic, layout-free checkpoints, and the exported model."""
