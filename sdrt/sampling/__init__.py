"""Sampling as independent pieces: a schedule of noise levels, a prediction type, a solver, and a source of noise.

Samples are kept as clean + sigma * noise, or for flow models as (1 - sigma) * clean + sigma * noise.
"""
