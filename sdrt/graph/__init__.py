"""Tensors, ops and tracing: a plain Python graph in NumPy's axis order, which knows no device."""
