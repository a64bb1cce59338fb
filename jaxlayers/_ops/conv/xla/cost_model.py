"""The heuristic by which "auto" ranks the XLA decompositions on CPU. Costs are in multiply-adds of a large matmul.

It only tells kinds of layer apart. `jaxlayers.autotune` measures real times.
"""

from jaxlayers._core.integers import round_up
from jaxlayers._dispatch.target import Target
from jaxlayers._ops.conv.descriptor import ConvDescriptor


def estimate_matmul_cost(conv: ConvDescriptor, lane_count: int) -> int:
    """Counts the conv's multiply-adds, including the lanes that a group's outputs leave unused."""
    return conv.pixel_count * conv.tap_count * conv.input_channels * round_up(conv.group_outputs, lane_count)


def estimate_memory_cost(element_count: float, lane_count: int) -> float:
    """Estimates loading or storing elements: a core multiplies 2 vectors in a cycle, but moves about 4 elements."""
    return element_count * 2 * lane_count / 4


def may_shard_members(conv: ConvDescriptor, target: Target) -> bool:
    """Returns whether the groups hold a vmap axis that XLA may shard. Only a matmul avoids gathering it."""
    return target.platform == "cpu" and target.sharding == "automatic" and conv.member_count > 1 and conv.is_static
