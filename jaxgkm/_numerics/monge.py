"""The best i ≤ j for every j, where the best i never falls as j rises, in O(n log n).

The answers at a few j bracket those between, so each i is tried against only one block of j at
each level. A block fills the vector lanes.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import index_of, tagged, value_of

# The most j of the first level, which try every i; and the i that a block tries at a time.
_FIRST, _CHUNK = 32, 4


def _radices(n: int) -> list[int]:
    """How many j each level puts in a block."""
    if 256 < n <= 32 * _FIRST:
        return [-(-n // 32), 32]
    levels = max(0, math.ceil(math.log(n / _FIRST, 16)))
    return [-(-n // 16**levels), *[16] * levels]


def padded_length(n: int) -> int:
    return math.prod(_radices(n))


def _window(tree: PyTree, start: Array, size: int) -> PyTree:
    take = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda a: take(a, start, size), tree)


def best_predecessors(
    score: Callable[[Array, Any, Array, Any], Array], left: PyTree, right: PyTree, n: int
) -> tuple[Float[Array, " m"], Int[Array, " m"]]:
    """For each j, the largest score(i, left[i], j, right[j]) over i ≤ j, and that i.

    Both trees hold arrays of length m = `padded_length(n)`.
    """
    (count, *radices), m = _radices(n), padded_length(n)

    def keys(i: Array, j: Array, lead: Array) -> Array:
        # Only the lead over a known score is tagged, so that the tag costs it almost no digits.
        return jnp.where(i <= j, tagged(lead, i.astype(np.int64), m), -1)

    def every(stride: int) -> tuple[Array, PyTree]:
        rows = jnp.arange(stride - 1, m, stride, dtype=np.int32)
        return materialized((rows, jax.tree.map(lambda a: a[stride - 1 :: stride], right)))

    def refine(best: Array, radix: int) -> tuple[Array, Array]:
        brackets = materialized(jnp.pad(index_of(best, m).astype(np.int32), (1, 0)))
        table = every(m // (len(best) * radix))

        def block(_: None, b: Array) -> tuple[None, tuple[Array, Array]]:
            (first, last), (j, ends) = _window(brackets, b, 2), _window(table, b * radix, radix)
            known = score(first, _window(left, first, 1), j, ends)

            def try_chunk(state: tuple[Array, Array]) -> tuple[Array, Array]:
                tries = (state[0] + step for step in range(_CHUNK))
                found = (keys(i, j, score(i, _window(left, i, 1), j, ends) - known) for i in tries)
                return state[0] + _CHUNK, reduce(jnp.maximum, found, state[1])

            start = first + 1, jnp.full(radix, first, np.int64)
            return None, (known, lax.while_loop(lambda s: s[0] <= last, try_chunk, start)[1])

        known, best = lax.scan(block, None, jnp.arange(len(best), dtype=np.int32))[1]
        return known.ravel(), best.ravel()

    i, candidates = jax.tree.map(lambda a: a[None], (jnp.arange(m, dtype=np.int32), left))
    j, ends = jax.tree.map(lambda a: a[:, None], every(m // count))
    known = score(i[:, :1], jax.tree.map(lambda a: a[:, :1], candidates), j, ends)
    best = jnp.maximum(keys(i, j, score(i, candidates, j, ends) - known).max(axis=1), 0)
    for radix in radices:
        known, best = refine(best, radix)
    return known.ravel() + value_of(best, m), index_of(best, m).astype(np.int32)
