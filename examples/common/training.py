"""Trains a classifier with a cross-entropy loss, and evaluates it."""

import argparse
import functools
import hashlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import jaxlayers as jl
from common.checkpoints import CheckpointManager, ExplainDataMismatch, History

Params = dict[str, Any]
LogitsFunction = Callable[..., Array]  # (params, inputs, dropout key or None) -> logits


class Dataset(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> "Dataset":
        return Dataset(self.inputs[rows], self.labels[rows])


class Model(NamedTuple):
    init_params: Callable[[Array], Params]
    compute_logits: LogitsFunction
    optimizer: optax.GradientTransformation
    batch_size: int
    settings: dict[str, Any]  # a checkpoint resumes only if its settings equal these


class TrainState(NamedTuple):
    """The training state. Its field names are keys of the checkpoint format."""

    params: Params
    optimizer: optax.OptState
    key: Array
    step: Array


def init_state(
    init_params: Callable[[Array], Params], optimizer: optax.GradientTransformation, seed: int
) -> TrainState:
    init_key, key = jax.random.split(jax.random.PRNGKey(seed))
    params = init_params(init_key)
    return TrainState(params, optimizer.init(params), key, jnp.zeros((), jnp.int32))


def compute_summed_loss(
    compute_logits: LogitsFunction, params: Params, batch: Dataset, key: Array | None = None
) -> Array:
    """Returns the cross-entropy summed over `batch`, as `jl.scaled_sgd` expects."""
    logits = compute_logits(params, batch.inputs, key)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).sum()


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def run_train_step(
    compute_logits: LogitsFunction, optimizer: optax.GradientTransformation, state: TrainState, batch: Dataset
) -> tuple[TrainState, Array]:
    """Returns `state` after one update on `batch`, and the batch's mean loss."""
    dropout_key = jax.random.fold_in(state.key, state.step)
    loss, grads = jax.value_and_grad(compute_summed_loss, argnums=1)(compute_logits, state.params, batch, dropout_key)
    updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
    params = optax.apply_updates(state.params, updates)
    return TrainState(params, optimizer_state, state.key, state.step + 1), loss / len(batch.labels)


def evaluate_model(model: Model, params: Params, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Returns the loss and the predicted label of every example in `dataset`."""
    starts = range(0, len(dataset.labels), model.batch_size)
    batches = (dataset.select_rows(slice(start, start + model.batch_size)) for start in starts)
    results = [_evaluate_batch(model.compute_logits, params, batch) for batch in batches]
    losses, predictions = zip(*results, strict=True)
    return np.concatenate(losses), np.concatenate(predictions)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_batch(compute_logits: LogitsFunction, params: Params, batch: Dataset) -> tuple[Array, Array]:
    logits = compute_logits(params, batch.inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels), logits.argmax(-1)


def fit_model(
    model: Model,
    train: Dataset,
    test: Dataset,
    options: argparse.Namespace,
    unit: str,
    explain_data_mismatch: ExplainDataMismatch = lambda _: None,
) -> tuple[Params, History]:
    """Trains `model` until `options.epochs` epochs are complete, resuming from `options.checkpoint` if it is set.

    `unit` labels the examples in the progress bar. `explain_data_mismatch` is passed to `CheckpointManager`.
    """
    state = init_state(model.init_params, model.optimizer, options.seed)
    if not options.checkpoint:
        return _run_epochs(model, train, test, options, unit, state, [], None)
    run_settings = {"batch size": model.batch_size, "seed": options.seed, "data": hash_datasets(train, test)}
    checkpoints = CheckpointManager(options.checkpoint, model.settings | run_settings, explain_data_mismatch)
    with checkpoints.resume_run(state) as (state, history):
        return _run_epochs(model, train, test, options, unit, state, history, checkpoints)


def _run_epochs(
    model: Model,
    train: Dataset,
    test: Dataset,
    options: argparse.Namespace,
    unit: str,
    state: TrainState,
    history: History,
    checkpoints: CheckpointManager | None,
) -> tuple[Params, History]:
    step = functools.partial(run_train_step, model.compute_logits, model.optimizer)
    if history:
        print(f"resuming after epoch {len(history)}", flush=True)
    elif options.autotune:
        print(jl.autotune(step, state, train.select_rows(slice(model.batch_size))), flush=True)

    for epoch in range(len(history) + 1, options.epochs + 1):
        batches, training_losses = _shuffle_into_batches(len(train.labels), model.batch_size, options.seed, epoch), []
        title = f"epoch {epoch}/{options.epochs}"
        interval = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every refresh of the progress bar
        for rows in tqdm(batches, title, mininterval=interval, unit=f" {unit}", unit_scale=batches.shape[1]):
            state, loss = step(state, train.select_rows(rows))
            training_losses.append(float(loss))
        test_losses, predictions = evaluate_model(model, state.params, test)
        metrics = {
            "training loss": float(np.mean(training_losses)),
            "test loss": float(test_losses.mean()),
            "accuracy": float(np.mean(predictions == test.labels)),
        }
        history.append(metrics)
        if checkpoints:
            checkpoints.save_step(int(state.step), state, history)
        print(f"epoch {epoch}:", ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()), flush=True)
    return state.params, history


def _shuffle_into_batches(example_count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """Returns each batch's row indices. The last partial batch is dropped so that the step compiles only once."""
    batch_size = min(batch_size, example_count)
    order = np.random.default_rng([seed, epoch]).permutation(example_count)
    return order[: example_count - example_count % batch_size].reshape(-1, batch_size)


def hash_datasets(train: Dataset, test: Dataset) -> str:
    digest = hashlib.sha256()
    for array in (*train, *test):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
