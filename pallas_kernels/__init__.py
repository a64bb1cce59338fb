"""Pallas kernels for LRN and for a convolution's weight gradient, on GPU and TPU.

Users select them with `implementation="pallas_gpu"` or `"pallas_tpu"`. The module of each kernel family defines:

- `compute_lrn` or `compute_weight_grad`, which launches the kernel.
- `BLOCKS`, the named block sizes that the `blocks` parameter selects from. The first is the default.
- `get_unsupported_reason`, which returns None if the kernel supports a problem. Otherwise it returns a phrase that
  follows the implementation's name in an error message, such as "requires groups=1, not groups=2".
"""
