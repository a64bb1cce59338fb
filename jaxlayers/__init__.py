"""Classic network layers as fast, pure JAX functions."""

from jaxlayers import reference
from jaxlayers._core.version import __version__ as __version__
from jaxlayers._dispatch.autotune import autotune
from jaxlayers._ops.conv.api import conv, conv_transpose, conv_weight_grad
from jaxlayers._ops.conv.drop_in import conv_general_dilated
from jaxlayers._ops.dense import dense
from jaxlayers._ops.describe import describe
from jaxlayers._ops.dropout import dropout
from jaxlayers._ops.initializers import init_conv, init_dense
from jaxlayers._ops.lrn.api import lrn
from jaxlayers._ops.optimizers import adagrad, scaled_sgd
from jaxlayers._ops.pool.api import avg_pool, max_pool
from jaxlayers._ops.split import concat, split
from jaxlayers._rewrite.hook import accelerate

__all__ = [
    "accelerate",
    "adagrad",
    "autotune",
    "avg_pool",
    "concat",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "conv_weight_grad",
    "dense",
    "describe",
    "dropout",
    "init_conv",
    "init_dense",
    "lrn",
    "max_pool",
    "reference",
    "scaled_sgd",
    "split",
]
