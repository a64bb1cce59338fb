"""Code that the examples share: options, data loading, training, checkpoints and plots."""
