"""The ops, by family. `sdrt.ops` gathers the public ones."""
