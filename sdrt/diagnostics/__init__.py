"""Checking and timing kernels and models on this machine."""
