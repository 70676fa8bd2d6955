"""The steps behind build_ggml.py. Nothing here is installed with sdrt."""
