"""The kernel registry, what a kernel is made of, and sdrt's own kernels (cpu/ and gpu/)."""
