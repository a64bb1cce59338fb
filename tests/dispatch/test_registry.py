"""Dispatch over a registry of implementations, tested with a minimal op that sums the rows of a matrix."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxlayers as jl
from jaxlayers._dispatch.descriptor import ArrayType, OpDescriptor
from jaxlayers._dispatch.implementation import Implementation
from jaxlayers._dispatch.primitive import OpPrimitive
from jaxlayers._dispatch.registry import Registry

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the meshes need CPU devices")

X = np.arange(32, dtype=np.float32).reshape(8, 4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SumOfRows(OpDescriptor):
    shape: tuple[int, int]
    layer_name, pass_name = "a sum", "forward"
    cache_key = property(lambda self: f"sum of {self.shape}")
    operands = property(lambda self: [ArrayType(self.shape, X.dtype, ("rows", "columns"))])
    results = property(lambda self: [ArrayType(self.shape[1:], X.dtype, ("columns",))])

    def get_shard(self, shards):
        """Rejects sharded columns, as an op with a window along that axis would."""
        return None if "columns" in shards else self.replace(shape=self.operands[0].get_shard_shape(shards))


class FakeOp:
    """An op with one implementation per keyword, whose value gives its fields. `now` is a fake clock for autotune."""

    def __init__(self, **implementations):
        self.runs, self.now = [], 0.0
        registry = Registry(*(self.make_implementation(name, **fields) for name, fields in implementations.items()))
        self.primitive = OpPrimitive("sum", registry)

    def make_implementation(self, name, cost, seconds=None, fault=lambda y: y, **fields):
        def advance_clock(y):
            self.now += seconds
            return y

        def run_sum(descriptor, target, x):
            assert x.shape == descriptor.shape
            self.runs.append((name, descriptor.shape, target.sharding))
            y = fault(x.sum(0))
            return [y if seconds is None else jax.pure_callback(advance_clock, y, y)]

        return Implementation(
            name=name, run=run_sum, estimate_cost=cost and (lambda descriptor, target: cost), **fields
        )

    def __call__(self, x, implementation="auto"):
        return self.primitive(SumOfRows(api_name="sum", implementation=implementation, shape=x.shape), x)[0]

    def select_implementation(self, implementation="auto"):
        jax.jit(lambda x: self(x, implementation)).lower(X)
        return self.runs[-1][0]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLAYERS_CACHE_DIR", str(tmp_path))


def test_auto_selects_cheapest_eligible_implementation():
    op = FakeOp(
        expensive={"cost": 3},
        cheap={"cost": 2},
        unsupported={"cost": 1, "check_support": lambda descriptor, target: "is never supported"},
        inexact={"cost": 1, "is_automatic": lambda descriptor, target: False},
        other_platform={"cost": 1, "platform": "tpu"},
        missing_pass={"cost": 1, "has_pass": lambda descriptor: False},
        unmeasured={"cost": None},
    )
    selected = [op.select_implementation(name) for name in ("auto", "missing_pass", "inexact")]
    assert selected == ["cheap", "cheap", "inexact"]
    supported = '"auto", "expensive", "cheap", "inexact", "unmeasured"'
    with pytest.raises(
        ValueError, match=f'^sum: implementation="unsupported" is never supported.*These can: {supported}\\.'
    ):
        jax.eval_shape(lambda x: op(x, "unsupported"), X)


def test_named_implementation_unsupported_at_lowering_raises():
    def get_unsupported_reason(descriptor, target):
        return "cannot be exported" if target.is_portable else None

    op = FakeOp(portable={"cost": 2}, local={"cost": 1, "check_support": get_unsupported_reason})
    assert op.select_implementation() == "local"
    jax.export.export(jax.jit(lambda x: op(x)))(X)
    assert op.runs[-1][0] == "portable"
    with pytest.raises(ValueError, match=r'"local" cannot be exported.*These can: "auto", "portable"\.'):
        jax.export.export(jax.jit(lambda x: op(x, "local")))(X)


def run_on_mesh(function, axis_type, spec, manual_axes=()):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type, axis_type), devices=jax.devices()[:4])
    if manual_axes:
        sum_over_shards = lambda x: jax.lax.psum(function(x), manual_axes)  # noqa: E731
        mapped = jax.shard_map(
            sum_over_shards, mesh=mesh, in_specs=P(manual_axes), out_specs=P(), axis_names=set(manual_axes)
        )
    with jax.set_mesh(mesh):
        return jax.jit(mapped if manual_axes else lambda x: function(x))(jax.device_put(X, spec))


@pytest.mark.parametrize(
    ("axis_type", "spec", "manual_axes", "shard_shape"),
    [
        (AxisType.Explicit, P("a"), (), (4, 4)),
        (AxisType.Explicit, P(("a", "b")), (), (2, 4)),
        (AxisType.Explicit, P(), (), (8, 4)),
        (AxisType.Auto, P(("a", "b")), ("a", "b"), (2, 4)),
    ],
    ids=["explicit", "explicit over two axes", "replicated", "full shard_map"],
)
def test_single_device_implementation_receives_each_shard(axis_type, spec, manual_axes, shard_shape):
    op = FakeOp(any_sharding={"cost": 2}, local={"cost": 1, "needs_one_device": True})
    np.testing.assert_array_equal(run_on_mesh(op, axis_type, spec, manual_axes), X.sum(0))
    assert op.runs == [("local", shard_shape, "one_device")]


@pytest.mark.parametrize(
    ("axis_type", "spec", "manual_axes"),
    [
        (AxisType.Auto, P("a"), ()),
        (AxisType.Explicit, P(None, "a"), ()),
        (AxisType.Auto, P(("a", "b")), ("a",)),
        (AxisType.Explicit, P(("a", "b")), ("a",)),
    ],
    ids=["automatic", "explicit along a window", "partial shard_map", "partial shard_map of an explicit mesh"],
)
def test_single_device_implementation_rejects_automatic_partitioning(axis_type, spec, manual_axes):
    op = FakeOp(any_sharding={"cost": 2}, local={"cost": 1, "needs_one_device": True})
    np.testing.assert_array_equal(run_on_mesh(op, axis_type, spec, manual_axes), X.sum(0))
    assert [(name, sharding) for name, _, sharding in op.runs] == [("any_sharding", "automatic")]
    with pytest.raises(ValueError, match=r'"local" runs on one device.*These can: "auto", "any_sharding"\.'):
        run_on_mesh(lambda x: op(x, "local"), axis_type, spec, manual_axes)


def run_autotune(op, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: op.now)
    return jl.autotune(lambda x: op(x), X)


@pytest.mark.parametrize(("seconds", "choice"), [(0.5, "candidate"), (0.98, "heuristic"), (2, "heuristic")])
def test_autotune_overrides_heuristic_only_for_clear_gain(seconds, choice, monkeypatch):
    op = FakeOp(heuristic={"cost": 1, "seconds": 1}, candidate={"cost": None, "seconds": seconds})
    (row,) = run_autotune(op, monkeypatch).rows
    assert (row.rule, row.choice, op.select_implementation()) == ("heuristic", choice, choice)
    assert row.gain == pytest.approx(2 if choice == "candidate" else 1)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(lambda y: 1.01 * y, "wrong values"), (lambda y: y * jnp.nan, "wrong values"), (lambda y: 1 / 0, "ZeroDivision")],
)
def test_autotune_drops_faulty_implementation(fault, reason, monkeypatch):
    op = FakeOp(correct={"cost": 2, "seconds": 1}, faulty={"cost": 3, "seconds": 0.1, "fault": fault})
    assert f"dropped faulty: {reason}" in str(run_autotune(op, monkeypatch))
    assert op.select_implementation() == "correct"


def test_autotune_skips_candidate_with_excessive_cost(monkeypatch):
    op = FakeOp(
        heuristic={"cost": 1, "seconds": 1},
        comparable={"cost": 5, "seconds": 1},
        too_costly={"cost": 1000, "seconds": 1},
    )
    assert list(run_autotune(op, monkeypatch).rows[0].seconds) == ["heuristic", "comparable"]
