"""Work on the tiles from `span[0]` up to `span[1]`, which may be traced.

On the CPU they take turns, so that each stays in the cache. An accelerator takes all at once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxgkm._numerics.devices import on_cpu
from jaxgkm._numerics.sorting import entry, with_entry


def _tile(arrays: tuple, i: Array) -> tuple:
    return jax.tree.map(lambda a: entry(a, i), arrays)


def _within(span: Any, inside: Array, outside: Any) -> Array:
    tiles = lax.broadcasted_iota(int, inside.shape, 0)
    return jnp.where((tiles >= span[0]) & (tiles < span[1]), inside, outside)


def over_span(function: Callable, arrays: tuple, span: Any, merge: Any, neutral: PyTree) -> PyTree:
    """`function` of each tile, merged by a ufunc. With no span, the arrays are one tile."""

    def add(i: Array, merged: PyTree) -> PyTree:
        return jax.tree.map(merge, merged, function(*_tile(arrays, i)))

    if span is None:
        return function(*arrays)
    if on_cpu():
        return lax.fori_loop(span[0], span[1], add, neutral)
    return jax.tree.map(
        lambda each, none: merge.reduce(_within(span, each, jnp.asarray(none)[None])),
        jax.vmap(function)(*arrays),
        neutral,
    )


def into_span(function: Callable, arrays: tuple, span: Any, results: PyTree) -> PyTree:
    """`function` of each tile, written over its entry of the `results`."""

    def write(i: Array, results: PyTree) -> PyTree:
        return jax.tree.map(lambda a, b: with_entry(a, b, i), results, function(*_tile(arrays, i)))

    if on_cpu():
        return lax.fori_loop(span[0], span[1], write, results)
    return jax.tree.map(lambda a, b: _within(span, a, b), jax.vmap(function)(*arrays), results)
