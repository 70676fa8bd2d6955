"""The steps behind build_ggml.py. A wheel carries them only for `sdrt add-backend`."""
