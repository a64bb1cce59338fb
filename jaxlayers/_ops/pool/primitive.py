"""The pooling primitive and its registry of implementations."""

from typing import Literal

from jaxlayers._dispatch.registry import Registry
from jaxlayers._dispatch.unary import UnaryPrimitive
from jaxlayers._ops.pool import xla
from jaxlayers._ops.pool.cpu import implementation as cpu

PoolImplementation = Literal["auto", "xla", "cpu"]

POOL = UnaryPrimitive("pool", Registry(xla.XLA, cpu.CPU), run_lax=xla.run_differentiable)
