"""Wraps Flax and Equinox models in one interface for training and inference."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jax import Array

from benchmarks.harness import timing

# The learning rate is low so that the weights, and therefore the workload, barely change between steps.
LEARNING_RATE, MOMENTUM = 1e-5, 0.9
_OPTIMIZER = optax.sgd(LEARNING_RATE, MOMENTUM)


class TrainState(NamedTuple):
    params: Any
    batch_stats: Any
    optimizer_state: Any


class Model(NamedTuple):
    # It maps (params, batch_stats, x, train) to (y, batch_stats).
    apply_model: Callable[[Any, Any, Array, bool], tuple[Array, Any]]
    params: Any
    batch_stats: Any
    is_channels_last: bool

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def init_state(self) -> TrainState:
        return TrainState(self.params, self.batch_stats, _OPTIMIZER.init(self.params))

    def run_inference(self, params: Any, batch_stats: Any, x: Array) -> Array:
        return self.apply_model(params, batch_stats, x, False)[0]

    def run_train_step(self, state: TrainState, x: Array, target: Array) -> TrainState:
        def compute_loss(params: Any) -> tuple[Array, Any]:
            y, batch_stats = self.apply_model(params, state.batch_stats, x, True)
            return ((y - target) ** 2).mean(), batch_stats

        grads, batch_stats = jax.grad(compute_loss, has_aux=True)(state.params)
        updates, optimizer_state = _OPTIMIZER.update(grads, state.optimizer_state)
        return TrainState(optax.apply_updates(state.params, updates), batch_stats, optimizer_state)


def _init_variables(shapes: Any, output_axis: int) -> Any:
    """Creates arrays for `shapes`. The frameworks' initialisers compile slowly and can sample an exact zero."""

    def init_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> Array:
        if jax.tree_util.keystr(path[-1:], simple=True) in ("bias", "mean"):
            return jax.device_put(np.zeros(leaf.shape, np.float32))
        if leaf.ndim == 1:  # a scale or a variance
            return jax.device_put(np.ones(leaf.shape, np.float32))
        fan_in = leaf.size // leaf.shape[output_axis]
        return jax.device_put(np.asarray(timing.sample_normal(*leaf.shape)) / np.float32(math.sqrt(fan_in)))

    return jax.tree.map_with_path(init_leaf, shapes)


def wrap_flax_module(module_type: Any, x: Array) -> Model:
    module = module_type()

    def apply_model(params: Any, batch_stats: Any, x: Array, train: bool) -> tuple[Array, Any]:
        y, mutated = module.apply({"params": params, "batch_stats": batch_stats}, x, train, mutable="batch_stats")
        return y, mutated.get("batch_stats", {})

    variables = _init_variables(jax.eval_shape(lambda: module.init(jax.random.key(0), x, False)), output_axis=-1)
    return Model(apply_model, variables["params"], variables.get("batch_stats", {}), is_channels_last=True)


def wrap_equinox_module(module_type: Any, x: Array) -> Model:
    def apply_model(module: Any, batch_stats: None, x: Array, train: bool) -> tuple[Array, None]:
        return jax.vmap(module)(x), None

    module = _init_variables(eqx.filter_eval_shape(module_type, jax.random.key(0)), output_axis=0)
    return Model(apply_model, module, None, is_channels_last=False)
