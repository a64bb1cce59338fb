"""A module for each lax operation that `accelerate` maps to an op descriptor."""
