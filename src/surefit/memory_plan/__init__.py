"""Estimates the memory and time of a layout from the shapes of a model, and resolves `auto` with that estimate."""
