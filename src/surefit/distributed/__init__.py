"""Spreads training over ranks: the process group, the parallel dimensions, the engines and their optimizers."""
