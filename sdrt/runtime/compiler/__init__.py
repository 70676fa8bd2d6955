"""From a traced graph to a ggml graph, in three passes.

`rewrite` chooses a kernel, or stock ggml, for each node. `assemble` gives each value a format and
adds conversions, which makes a `Program`. `emit` makes that program's ggml tensors.
"""
