"""Families of models, one in each file. A file that is added here is found by itself."""
