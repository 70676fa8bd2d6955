"""From a traced graph to a ggml graph: choosing kernels and formats, and lowering the rest."""
