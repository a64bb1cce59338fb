"""With one operand shared, `vmap` merges its members into dw's channels, which must not share Winograd's checks."""

import jax
import numpy as np
import pytest
from support.arrays import draw_normal
from support.cpu_configs import requires_kernels

import jaxlayers as jl


@requires_kernels
@pytest.mark.parametrize("implementation", ["auto", "cpu_winograd"])
@pytest.mark.parametrize("batched_operand", ["x", "dy"])
def test_large_member_does_not_change_another_members_weight_grad(batched_operand, implementation):
    x, dy = (np.array(draw_normal(seed, (4, 16, 16, 20))) for seed in range(2))
    x[:, 12:], dy[:, 12:] = -9999, 0  # only the last row of taps reads the fill, so the other taps need recomputing
    operands = {"x": x, "dy": dy}
    in_axes = tuple(0 if name == batched_operand else None for name in operands)
    compute_dw = jax.jit(
        jax.vmap(lambda x, dy: jl.conv_weight_grad(x, dy, 3, padding="SAME", implementation=implementation)[0], in_axes)
    )

    def run_beside(neighbour):
        members = np.stack([operands[batched_operand], neighbour])
        return compute_dw(*(operands | {batched_operand: members}).values())[0]

    large = 1e6 * np.array(draw_normal(2, x.shape))
    np.testing.assert_array_equal(run_beside(large), run_beside(np.zeros_like(x)))
