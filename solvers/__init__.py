"""Symmetry, bounds, path selection, rounding and link scheduling."""
