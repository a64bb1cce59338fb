"""The layers, and the initialisers and optimisers of their parameters."""
