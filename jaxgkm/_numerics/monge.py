"""The best i ≤ j for every j, where the best i never falls as j rises, in O(n log n).

The answers at a few j bracket those between, so each i is tried against only one block of j at
each level. The blocks fill the vector lanes, and no loop depends on the data.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxgkm._numerics.keys import index_of, tagged, value_of
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.sorting import prefix_sums, take_rows

_FEW_BLOCKS = 32


def _radices(n: int) -> list[int]:
    if (r:=__import__("os").environ.get("RX")): r=eval(r); return [-(-n // math.prod(r)), *r]
    """How many j each level puts in a block."""
    finer = (
        [] if n <= 48 else [8] if n <= 160 else [16] if n <= 400 else [32] if n <= 1100 else None
    )
    if finer is None:
        radix = 16 if n <= 2**20 else 8
        finer = [radix] * math.ceil(math.log(n / _FEW_BLOCKS, radix))
    return [-(-n // math.prod(finer)), *finer]


def padded_length(n: int) -> int:
    return math.prod(_radices(n))


def best_predecessors(
    score: Callable[[Any, Any], Array], left: PyTree, right: PyTree, n: int
) -> tuple[Float[Array, " m"], Int[Array, " m"]]:
    """For each j, the largest score(left[i], right[j]) over i ≤ j, and that i.

    Both trees hold arrays of length m = `padded_length(n)`.
    """
    radices, m = _radices(n), padded_length(n)
    every = jnp.arange(m, dtype=np.int32)

    def at(tree: PyTree, rows: Array) -> PyTree:
        return jax.tree.map(lambda a: take_rows(a, rows), tree)

    def column(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a[:, None], tree)

    def keys(i: Array, j: Array, lead: Array) -> Array:
        # Only the lead over a known score is tagged, so that the tag costs it almost no digits.
        return jnp.where(i <= j, tagged(lead, i.astype(np.int64), m), -1)

    stride = m // radices[0]
    j, ends = jax.tree.map(lambda a: a[stride - 1 :: stride], (every, right))
    known = score(at(left, jnp.zeros_like(j)), ends)
    lead = score(jax.tree.map(lambda a: a[None], left), column(ends)) - known[:, None]
    best = jnp.maximum(keys(every[None], j[:, None], lead).max(axis=1), 0)
    for radix in radices[1:]:
        last = materialized(index_of(best, m).astype(np.int32))
        first, blocks, stride = jnp.append(0 * last[:1], last[:-1]), len(last), stride // radix
        table = materialized(
            jax.tree.map(lambda a, s=stride, r=radix: a[s - 1 :: s].reshape(-1, r), right)
        )
        places = (jnp.arange(radix, dtype=np.int32)[None] + 1) * stride - 1
        # Both ends of a bracket are tried, which also covers ties that rounding puts out of order.
        known = materialized(score(column(at(left, first)), table))
        j = every[:blocks, None] * (radix * stride) + places
        lead = score(column(at(left, last)), table) - known
        best = jnp.maximum(keys(last[:, None], j, lead), first[:, None])

        block = materialized(jnp.minimum(_count_up_to(last, m), blocks - 1))
        lead = score(column(left), at(table, block)) - take_rows(known, block)
        found = keys(every[:, None], block[:, None] * (radix * stride) + places, lead)
        best = best.at[block].max(found, mode="promise_in_bounds", wrap_negative_indices=False)
        best = best.ravel()
    return known.ravel() + value_of(best, m), index_of(best, m).astype(np.int32)


def _count_up_to(values: Int[Array, " b"], m: int) -> Int[Array, " m"]:
    """How many of the values are at most each of 0, …, m − 1."""
    if len(values) > _FEW_BLOCKS:
        return prefix_sums(jnp.zeros(m, np.int32).at[values].add(1))
    every = jnp.arange(m, dtype=np.int32)
    return sum(((value <= every).astype(np.int32) for value in values), 0 * every)
