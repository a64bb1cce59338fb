"""The LRN primitive and its registry of implementations."""

from typing import Literal

from jaxlayers._dispatch.registry import Registry
from jaxlayers._dispatch.unary import UnaryPrimitive
from jaxlayers._ops.lrn import pallas, xla
from jaxlayers._ops.lrn.cpu import implementation as cpu

LrnImplementation = Literal["auto", "xla", "cpu", "pallas_gpu", "pallas_tpu"]

LRN = UnaryPrimitive("lrn", Registry(xla.XLA, cpu.CPU, pallas.GPU, pallas.TPU), run_lax=xla.apply_formula)
