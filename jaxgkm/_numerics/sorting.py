"""Sorting, prefix sums and selection, in the forms that are fast on each platform."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.fusion import as_one_kernel, materialized

_FOLD = 8
# So few values are not worth a call to NumPy.
_FEW = 8


def _sort_in_place(_context: Any, out: Any, _aliased: Any) -> None:
    np.asarray(out).sort()


def _argsort_into(_context: Any, out: Any, x: Any) -> None:
    np.asarray(out)[...] = np.asarray(x).argsort()


def sort(x: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Sort the last axis, NaN last. It has no derivative.

    XLA's sort on the CPU is some 50 times slower than NumPy's.
    """
    if x.size <= _FEW:
        return jnp.sort(lax.stop_gradient(x))
    with_numpy = buffer_callback(
        _sort_in_place,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        vmap_method="broadcast_all",
        input_output_aliases={0: 0},
    )
    return lax.platform_dependent(lax.stop_gradient(x), cpu=with_numpy, default=jnp.sort)


def argsort(x: Float[Array, "*batch n"]) -> Int[Array, "*batch n"]:
    """The indices that sort the last axis, with ties in no set order."""
    if x.size <= _FEW:
        return _plain_argsort(lax.stop_gradient(x))
    with_numpy = buffer_callback(
        _argsort_into, jax.ShapeDtypeStruct(x.shape, np.int32), vmap_method="broadcast_all"
    )
    return lax.platform_dependent(lax.stop_gradient(x), cpu=with_numpy, default=_plain_argsort)


def _plain_argsort(x: Array) -> Array:
    return jnp.argsort(x).astype(np.int32)


def lexical_order(points: Float[Array, "k p"], blur: Any = 0.0) -> Int[Array, " k"]:
    """By the first coordinate in which two points differ by more than `blur`."""
    gaps, p = points[:, None] - points[None], points.shape[1]
    # The first deciding coordinate, with the sign of its gap in the last bit.
    codes = 2 * jnp.arange(p, dtype=np.int32)[None, None] + (gaps > 0)
    before = (jnp.where(jnp.abs(gaps) > blur, codes, 2 * p).min(axis=2) & 1).sum(axis=1)
    return ascending(before)


def ranks(values: Array) -> Int[Array, " k"]:
    """Of a few values, by comparing all pairs. Of equal ones the first is the lowest."""
    order, own, other = jnp.arange(len(values), dtype=np.int32), values[:, None], values[None]
    ahead = jnp.where(order[None] < order[:, None], other <= own, other < own)
    return ahead.sum(axis=1, dtype=np.int32)


def first_least(values: Float[Array, "k *batch"]) -> Int[Array, "*batch"]:
    """`argmin` down a short first axis, which keeps to whole vectors."""
    order = lax.broadcasted_iota(np.int32, values.shape, 0)
    return jnp.where(values == values.min(axis=0, keepdims=True), order, len(values) - 1).min(
        axis=0
    )


def ascending(values: Array) -> Int[Array, " k"]:
    """`argsort` for a few values, which fuses with other code as a sort does not."""
    order = jnp.arange(len(values), dtype=np.int32)
    return jnp.where(ranks(values)[None] == order[:, None], order[None], 0).max(axis=1)


def prefix_sums(x: Float[Array, "n *batch"]) -> Float[Array, "n *batch"]:
    """Cumulative sums down the first axis. It has no derivative.

    On the CPU a loop is five times faster than `cumsum`, if XLA makes one kernel of it.
    """

    plain = partial(jnp.cumsum, axis=0)
    return lax.platform_dependent(
        lax.stop_gradient(x), cpu=partial(as_one_kernel, _accumulate), default=plain
    )


def _accumulate(x: Array) -> Array:
    def add(row: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        total, x = state
        total += entry(x, row)
        return total, with_entry(x, total, row)

    return lax.fori_loop(0, len(x), add, (jnp.zeros_like(x[0]), x))[1]


def entry(array: Array, index: Any, axis: int = 0) -> Array:
    """`array[index]` along an axis, for one index that is known to be in range."""
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def with_entry(array: Array, value: Array, index: Any) -> Array:
    """`array.at[index].set(value)`, likewise."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def take_rows(x: Float[Array, "n batch"], rows: Int[ArrayLike, " m"]) -> Float[Array, "m batch"]:
    """x[rows], for rows known to be in range, which XLA then fuses without checks."""
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def first_maximum(values: Float[Array, "n batch"], rtol: float) -> Int[Array, " batch"]:
    """The first row at which `values` is within `rtol` of its maximum.

    Reductions are slow on the CPU, `argmax` most of all. So elementwise maxima shrink the rows
    eightfold at a time, and the search descends through those levels.
    """
    levels = [materialized(values)]
    while (n := len(levels[-1])) > 1:
        starts = _FOLD * jnp.arange(-(-n // _FOLD), dtype=np.int32)
        strides = (jnp.minimum(starts + j, n - 1) for j in range(min(_FOLD, n)))
        members = (take_rows(levels[-1], rows) for rows in strides)
        levels.append(materialized(reduce(jnp.maximum, members)))
    best = levels.pop()
    threshold, index = best - rtol * jnp.abs(best), jnp.zeros(best.shape, np.int32)
    for level in reversed(levels):
        rows = jnp.minimum(
            _FOLD * index + np.arange(_FOLD, dtype=np.int32)[:, None], len(level) - 1
        )
        reached = jnp.take_along_axis(level, rows, axis=0, mode="clip") >= threshold
        index = materialized(jnp.where(reached, rows, rows[-1:]).min(axis=0, keepdims=True))
    return index[0]
