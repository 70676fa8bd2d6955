"""From a Python function to work on a device.

`jit.py` traces a function once for each kind of call. `compiler/` turns the graph into programs.
Each program becomes an `ExecutionPlan`, which runs on one of `devices/`.
"""
