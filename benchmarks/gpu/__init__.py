"""Support modules for the commands that benchmark and inspect the Pallas kernels, on GPU and on TPU."""
