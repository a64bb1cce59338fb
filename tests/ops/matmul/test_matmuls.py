"""Matmuls on the conv kernels: lax's tall-skinny ones under `accelerate`, and tall-skinny or small-M `dense`."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.acceleration import (
    assert_same_when_accelerated,
    draw_numpy_normals,
    enable_acceleration,
    parse_kernel_passes,
    requires_cpu,
)
from support.arrays import assert_close, jit_unoptimized, make_value_and_grads

import jaxlayers as jl

pytestmark = requires_cpu
TALL_SKINNY, SMALL_M = ((8, 1025, 48), (48, 130)), ((9, 1500), (1500, 1296))


def count_kernels(text):
    return len(re.findall(r'custom_call_target="jaxlayers_', text))


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("abi,io->abo", TALL_SKINNY),
        ("abi,oi->abo", ((8, 1025, 48), (130, 48))),
        ("aij,ijo->ao", ((8200, 6, 8), (6, 8, 64))),
    ],
)
def test_tall_skinny_lax_matmul_runs_on_kernels(formula, shapes):
    x, w = draw_numpy_normals(*shapes)
    log_lines = assert_same_when_accelerated(make_value_and_grads(functools.partial(jnp.einsum, formula)), x, w / 8)
    assert parse_kernel_passes(log_lines) == {"conv forward", "conv weight_grad"}


@pytest.mark.parametrize(
    ("formula", "shapes", "options"),
    [
        ("ai,io->ao", SMALL_M, {}),
        ("ai,io->ao", ((512, 512), (512, 512)), {}),
        ("gai,gio->gao", ((2, 8200, 48), (2, 48, 64)), {}),
        ("aib,io->abo", ((8, 48, 1025), (48, 64)), {}),
        ("abi,io->abo", TALL_SKINNY, {"precision": "BF16_BF16_F32"}),
        ("abi,io->abo", TALL_SKINNY, {"preferred_element_type": jnp.bfloat16}),
    ],
)
def test_other_matmuls_lower_unchanged(formula, shapes, options):
    def lower_matmul():
        operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        return jax.jit(functools.partial(jnp.einsum, formula, **options)).lower(*operands).as_text()

    before = lower_matmul()
    with enable_acceleration():
        assert lower_matmul() == before


@pytest.mark.parametrize(
    ("shapes", "is_transposed", "kernel_count"),
    [(TALL_SKINNY, False, 3), (TALL_SKINNY, True, 3), (SMALL_M, False, 3), (SMALL_M, True, 2)],
)
def test_dense_matches_lax_without_large_copies(shapes, kernel_count, is_transposed):
    def apply_dense(library, x, w):
        return library.dense(x, w.T if is_transposed else w, activation="tanh")

    x, w = draw_numpy_normals(*shapes)
    w = (w.T if is_transposed else w) / len(w)
    compiled = jax.jit(make_value_and_grads(functools.partial(apply_dense, jl))).lower(x, w).compile()
    expected = jit_unoptimized(make_value_and_grads(functools.partial(apply_dense, jl.reference)))(x, w)
    assert_close(compiled(x, w), expected)
    assert count_kernels(compiled.as_text()) == kernel_count
    copies = re.findall(r"f32\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text())
    assert all(math.prod(map(int, shape.split(","))) < max(x.size, w.size) for shape in copies)


@pytest.mark.parametrize("shapes", [TALL_SKINNY, SMALL_M], ids=["tall-skinny", "small-M"])
def test_dense_kernels_match_reference_on_masks_zeros_and_nans(shapes):
    def run_passes(library, x, w, dy):
        y, backward = jax.vjp(library.dense, x, w)
        return y, *backward(dy)

    (*batch, in_features), (_, out_features) = shapes
    rng, row_count = np.random.default_rng(0), math.prod(batch)
    x, w, dy = (
        rng.integers(-3, 4, shape).astype(np.float32)  # integers sum exactly in any order
        for shape in ((row_count, in_features), (in_features, out_features), (row_count, out_features))
    )
    x[0, 0], w[0] = 1e20, 0  # a large value multiplied only by zero weights
    dy[0] = 0  # its example is masked
    x[:, 1], w[:, 1] = 0, 0  # reductions whose terms are all zero
    x[-1, -1], dy[-2, -1] = np.nan, np.nan
    compiled = jax.jit(functools.partial(run_passes, jl)).lower(x, w, dy).compile()
    assert count_kernels(compiled.as_text()) == 3
    for actual, expected in zip(
        compiled(x, w, dy), jit_unoptimized(functools.partial(run_passes, jl.reference))(x, w, dy), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_dense_kernels_match_reference_under_transformations():
    def compute_loss(library, x, w):
        return jnp.sum(library.dense(x, w, activation="tanh") ** 2)

    def apply_transformations(library, xs, w):
        grad = jax.grad(functools.partial(compute_loss, library), (0, 1))
        mapped = jax.grad(lambda w: jax.vmap(functools.partial(compute_loss, library), (0, None))(xs, w).sum())(w)
        return mapped, jax.grad(lambda w: jnp.sum(grad(xs[0], w)[0] ** 2))(w), jax.lax.map(lambda x: grad(x, w), xs)

    xs, w = draw_numpy_normals((2, *SMALL_M[0]), SMALL_M[1])
    actual, expected = (
        jit_unoptimized(functools.partial(apply_transformations, library))(xs, w / 64) for library in (jl, jl.reference)
    )
    assert_close(actual, expected)


def test_dense_export_contains_only_xla_matmul():
    exported = jax.export.export(jax.jit(jl.dense), platforms=("cpu", "cuda"))(*draw_numpy_normals(*SMALL_M))
    assert "dot_general" in exported.mlir_module()
    assert "custom_call" not in exported.mlir_module()
