"""The interface that every implementation of an op provides."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Self

from jax import Array

from jaxlayers._dispatch.descriptor import OpDescriptor
from jaxlayers._dispatch.target import Platform, Target

Run = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Implementation[T: OpDescriptor]:
    """An algorithm or kernel that runs a layer's passes.

    Attributes:
        name: The value of `implementation=` that selects it.
        run: `run(op, target, *operands)` returns arrays with the types of `op.results`. The op is never empty, and
            JAX transforms the layer's primitive, not this function.
        estimate_cost: Estimates the time of a supported op, in multiply-adds of a large matmul. If it is None,
            "auto" selects the implementation only where it was measured fastest. The default ranks it last.
        check_support: Returns why an op is unsupported, as a phrase that follows `name`, or None.
        is_automatic: Whether "auto" may select it for an op, with or without tuning.
        is_preferred: Whether the heuristic ranks it above all non-preferred implementations, regardless of cost.
        has_pass: Whether it implements an op's pass. Other passes run as "auto", even if it is requested by name.
        platform: The only platform that it runs on, or None for all.
        needs_one_device: Whether XLA is unable to partition it.
        runs_while_tracing: Whether, if requested by name, it is called at trace time, because Pallas's interpreters
            cannot run in a lowering rule. It must then support `jax.vmap`.
        get_kernel_name: Returns the kernel that runs an op. A measurement applies only to the kernel that it timed.
        get_variants: Returns a `run` function for each named configuration of that kernel, such as block sizes.
    """

    name: str
    run: Run
    estimate_cost: Callable[[T, Target], float] | None = lambda op, target: math.inf
    check_support: Callable[[T, Target], str | None] = lambda op, target: None
    is_automatic: Callable[[T, Target], bool] = lambda op, target: True
    is_preferred: bool = False
    has_pass: Callable[[T], bool] = lambda op: True
    platform: Platform | None = None
    needs_one_device: bool = False
    runs_while_tracing: bool = False
    get_kernel_name: Callable[[T], str] = lambda op: ""
    get_variants: Callable[[T], Mapping[str, Run]] = lambda op: {}

    def select_variant(self, op: T, variant: str) -> Self:
        return dataclasses.replace(self, run=self.get_variants(op)[variant])

    def get_unsupported_reason(self, op: T, target: Target) -> str | None:
        """Returns why `op` is unsupported on `target`, or None. Checks the platform and sharding first."""
        if self.platform not in (None, target.platform):
            return f"runs on {self.platform}, not on {target.platform}"
        if self.needs_one_device and target.sharding != "one_device":
            return (
                "runs on one device, and needs jax.shard_map over the whole mesh, or an explicit mesh that shards "
                "no window axis and no reduced channel axis"
            )
        return self.check_support(op, target)

    def supports(self, op: T, target: Target) -> bool:
        return self.has_pass(op) and self.get_unsupported_reason(op, target) is None
