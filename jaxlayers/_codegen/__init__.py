"""Generates vector code from Python functions, and runs it inside an XLA program. It is independent of any layer.

Only `cpu_info`, `shapes` and `cost_model` can be imported without llvmlite, so import the others on first use.
"""
