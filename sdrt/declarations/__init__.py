"""The tables of settings, input pictures and model parts, which every front end derives its own from."""
