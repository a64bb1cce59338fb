"""Records which code path each generated conv kernel takes. No other test module knows the planner's classes."""

import contextlib
from unittest import mock

from jaxlayers._ops.conv.cpu.plan import ConvPlan

_PATH_NAMES = {
    "DirectConv": "packed, lanes along {}",
    "DirectWeightGrad": "packed, lanes along {}",
    "UnpackedConv": "unpacked, lanes along {}",
    "UnpackedWeightGrad": "unpacked, lanes along {}",
    "PointwiseConv": "pointwise",
    "WinogradConv": "winograd",
    "WinogradWeightGrad": "winograd",
}
_AXIS_NAMES = {"out": "outputs", "group": "groups", "pixel_block": "pixel blocks", "in": "inputs"}
_PASS_NAMES = {"y": "y", "x": "dx", "w": "dw"}


@contextlib.contextmanager
def record_conv_paths():
    """Yields a set that receives (path, pass) for each conv kernel lowered in the block, when the block exits."""
    paths = set()
    with mock.patch.object(ConvPlan, "call_kernel", autospec=True, side_effect=ConvPlan.call_kernel) as spy:
        yield paths
    for (plan, *_), _ in spy.call_args_list:
        path = _PATH_NAMES[type(plan).__name__].format(_AXIS_NAMES[plan.microkernel.lanes_axis])
        paths.add((path, _PASS_NAMES[plan.nest.conv.result_role]))
