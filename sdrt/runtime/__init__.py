"""From a traced graph to work on a device: rewriting, formats, lowering, scheduling and capture."""
