"""Builds optimizers, and saves their state in a form that any engine can load."""
