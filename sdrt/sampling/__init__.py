"""Sampling as independent pieces: a schedule of noise levels, a prediction type, a solver, and a source of noise.

Samples are kept as clean + sigma * noise throughout; a prediction type scales them to what its network expects.
"""
