"""Optimized operations. Each has a plain counterpart, and tests check that the two agree in value and gradient."""
