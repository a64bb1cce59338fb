"""Selects the implementation of an op and partitions it over devices, independently of any specific op."""
