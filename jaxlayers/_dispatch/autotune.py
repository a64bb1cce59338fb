"""The public `autotune` function."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxlayers._dispatch import autotune_cache
from jaxlayers._dispatch.measurement import list_timed_candidates, measure_candidates
from jaxlayers._dispatch.registry import Selection, record_selections
from jaxlayers._dispatch.report import Report, Row


def autotune(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Times the implementations of every conv, LRN and pool in `fn`, and makes "auto" select the fastest.

        choice = fastest if median_time(fastest) * 1.05 <= min_time(rule) else rule

    `fn` is traced but not run. Only the passes that it computes are tuned, so pass the whole training step. JAX's
    caches are cleared, so the choices apply to functions that are already jitted. Results are cached for later
    processes in `$JAXLAYERS_CACHE_DIR` or the user's cache directory, and a cached pass is not timed again. In a
    multi-process job, every process must call this; all use process 0's choices, and nothing is written to disk.

    Args:
        fn: A function that `jax.jit` can trace.
        *args: Its arguments. Arrays and `jax.ShapeDtypeStruct`s are traced, and anything else is static.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        A report that prints as a table. Each of its `rows` has `layer`, `step`, `seconds`, `dropped`, `rule`,
        `choice` and `gain`.

    Example:
        >>> report = jl.autotune(jl.lrn, jnp.ones((2, 8)))
        >>> [(row.step, row.choice) for row in report.rows]
        [('forward', 'xla')]
    """
    from tqdm import tqdm

    if not callable(fn):
        raise TypeError(
            f"autotune: fn must be a function, but got {type(fn).__name__}. "
            "Write autotune(fn, *args), not autotune(fn(*args))."
        )
    selections = _collect_selections(fn, args, kwargs)
    cached_rows = [_load_cached_row(selection) for selection in selections]
    with jax.set_mesh(None):
        progress = tqdm(selections, "Tuning", unit="pass", leave=False)
        rows = [row or measure_candidates(selection) for selection, row in zip(progress, cached_rows, strict=True)]
        if jax.process_count() > 1 and selections:
            rows = _broadcast_choices(selections, rows)
    errors = [
        autotune_cache.save_result(selection.descriptor, selection.target, row)
        for selection, row, cached_row in zip(selections, rows, cached_rows, strict=True)
        if row != cached_row
    ]
    jax.clear_caches()
    notes = [f"Not stored, so these choices apply only to this process: {error}" for error in errors if error][:1]
    if hit_count := len(cached_rows) - cached_rows.count(None):
        hint = f"delete {directory}" if (directory := autotune_cache.get_cache_directory()) else "start a new process"
        notes.append(f"{hit_count} of {len(rows)} passes were timed earlier. To time them again, {hint}.")
    return Report(tuple(rows), tuple(notes))


def _load_cached_row(selection: Selection) -> Row | None:
    """Returns the cached result for `selection`, if it compared the same candidates that would be timed now."""
    row, names = autotune_cache.load_result(selection.descriptor, selection.target), list_timed_candidates(selection)
    return row if row and {*row.seconds, *row.dropped} == set(names) and row.choice in names else None


def _collect_selections(fn: Callable[..., object], args: object, kwargs: object) -> list[Selection]:
    """Lowers `fn(*args, **kwargs)` and returns the distinct selections that "auto" makes."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError("autotune: an argument is a traced value. Call autotune outside jax.jit and jax.grad.")

    def call_with_arrays(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)]

    jax.clear_caches()
    with record_selections() as selections:
        jax.jit(call_with_arrays).lower(arrays)
    return list({(each.descriptor.cache_key, each.target): each for each in selections}.values())


def _broadcast_choices(selections: list[Selection], rows: list[Row]) -> list[Row]:
    """Returns `rows` with the choices of process 0."""
    from jax.experimental.multihost_utils import broadcast_one_to_all

    names = [selection.registry.names for selection in selections]
    local_indices = [options.index(row.choice) for options, row in zip(names, rows, strict=True)]
    indices = broadcast_one_to_all(np.array(local_indices, np.int32))
    return [dataclasses.replace(row, choice=options[i]) for row, options, i in zip(rows, names, indices, strict=True)]
