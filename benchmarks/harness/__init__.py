"""Code that the benchmark commands share: timing, reporting, case lists, baselines and PyTorch ports."""
