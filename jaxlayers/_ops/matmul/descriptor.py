"""Classifies the matmul shapes at which XLA's operand copies dominate, and runs them as 1x1 convs."""

from typing import NamedTuple

from jax import Array, lax

from jaxlayers._ops.conv.descriptor import ArrayName, ConvDescriptor
from jaxlayers._ops.conv.primitive import bind_conv

# In multiply-adds, about 0.3 ms. A smaller matmul does not amortize compiling a kernel.
_MIN_WORK = 1 << 24
# With fewer features, the microkernel is too narrow to be faster than XLA.
_MIN_FEATURES = 32
# A partial panel of N takes as long as a full one of NR columns, which only a large N amortizes.
_NR, _MIN_UNALIGNED_N = 16, 128
# The ratio of batch to features, or its inverse, from which XLA's copies matter.
_MIN_ASPECT_RATIO = 4


class Matmul(NamedTuple):
    """The shape of `lhs (M, K) @ rhs (K, N)`. A transposed operand is column-major in memory."""

    m: int
    k: int
    n: int
    is_lhs_transposed: bool = False
    is_rhs_transposed: bool = False

    @property
    def is_tall_skinny(self) -> bool:
        """Whether this is a pass of a dense layer with a large batch and small weights."""
        batch, *features = self._layer_sizes
        return self._is_kernel_efficient and batch >= _MIN_ASPECT_RATIO * max(features)

    @property
    def is_small_m(self) -> bool:
        """Whether M is much smaller than K and N. For M <= 2, XLA does not copy rhs."""
        is_small = 2 < self.m <= min(self.k, self.n) // _MIN_ASPECT_RATIO
        return self._is_kernel_efficient and is_small and not self.is_lhs_transposed

    @property
    def is_small_k(self) -> bool:
        """Whether K is much smaller than M and N, as in the weight gradient of a small-M matmul."""
        is_small = 2 < self.k <= min(self.m, self.n) // _MIN_ASPECT_RATIO
        return is_small and self.n % _NR == 0 and self.m * self.k * self.n >= _MIN_WORK

    @property
    def _layer_sizes(self) -> tuple[int, int, int]:
        """The batch, inputs and outputs of the dense layer whose forward pass or weight gradient this is."""
        return (self.k, self.m, self.n) if self.is_lhs_transposed else (self.m, self.k, self.n)

    @property
    def _is_kernel_efficient(self) -> bool:
        batch, inputs, outputs = self._layer_sizes
        if self.is_lhs_transposed and self.is_rhs_transposed:
            return False
        fills_panels = self.n % _NR == 0 or self.n >= _MIN_UNALIGNED_N
        return fills_panels and min(inputs, outputs) >= _MIN_FEATURES and batch * inputs * outputs >= _MIN_WORK

    def run_as_conv(self, api_name: str, lhs: Array, rhs: Array) -> Array:
        """Multiplies `lhs` and `rhs`, given in memory order. Each of M, K and N may span several axes."""
        batch, inputs, outputs = self._layer_sizes
        op = ConvDescriptor(
            api_name=api_name,
            implementation="auto",
            result_role="w" if self.is_lhs_transposed else "y",
            batch_size=1,
            group_inputs=inputs,
            group_outputs=outputs,
            image_shape=(batch,),
            kernel_shape=(1,),
            stride=(1,),
            dilation=(1,),
            padding=((0, 0),),
            dtype=lhs.dtype,
            precision=lax.Precision.HIGHEST,
            is_gradient=self.is_lhs_transposed,
            weights_first=self.is_rhs_transposed,
        )
        name: ArrayName = "y" if self.is_lhs_transposed else "w"
        rhs = rhs.reshape(outputs, inputs, 1).T if self.is_rhs_transposed else rhs.reshape(op.get_shape(name))
        return bind_conv(op, {"x": lhs.reshape(op.get_shape("x")), name: rhs})[0][0]
