"""Utilities shared by all layers: arguments, dtypes, windows, sharding, gradient rules and integer arithmetic."""
