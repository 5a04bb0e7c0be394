"""Passes over many rows, a cache-sized tile at a time.

Code built on these runs in two ways. Under `jit` it is one program on one core. Called as it is,
its loops run in Python and each pass is shared among the cores, which suits one large sample.
"""

import math
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jaxgkm._numerics.batching import Collector
from jaxgkm._numerics.devices import on_cpu
from jaxgkm._numerics.fusion import outermost_jit
from jaxgkm._numerics.precision import FOR_ROWS, transforming
from jaxgkm._numerics.threads import CORES, in_threads

# In one call on one core, whose results are then copied.
_MOST_ROWS = 2**20


def kernel[T](function: Callable[..., T]) -> Callable[..., T]:
    """Compile a function, unless its caller is being compiled. Keyword arguments are static."""

    def with_static(*args: Any, static: tuple) -> T:
        return function(*args, **dict(static))

    with_static.__name__ = function.__name__
    jitted = outermost_jit(with_static, FOR_ROWS, static_argnames="static")

    @wraps(function)
    def wrapper(*args: Any, **static: Any) -> T:
        if transforming():
            return function(*args, **static)
        return jitted(*args, static=tuple(static.items()))

    return wrapper


def repeat_while[T](going: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
    if transforming():
        return lax.while_loop(going, advance, state)
    while going(state):
        state = advance(state)
    return state


class Tile(NamedTuple):
    """Some consecutive rows. The last tile of a pass overlaps the one before."""

    start: Int[Array, ""] | int
    size: int
    first_fresh: Int[Array, ""] | None = None

    def of(self, array: Any, axis: int = 0) -> Any:
        if array is None or array.shape[axis] == self.size:
            return array
        return lax.dynamic_slice_in_dim(
            array, self.start, self.size, axis, allow_negative_indices=False
        )

    def columns(self, x: Array) -> list[Array]:
        """Sliced one by one, since XLA then reads them in place while it computes."""
        start, zero = jnp.int32(self.start), np.int32(0)
        return [
            lax.dynamic_slice(x, (start, zero + q), (self.size, 1), allow_negative_indices=False)
            for q in range(x.shape[1])
        ]

    @property
    def rows(self) -> Int[Array, " size"]:
        return self.start + jnp.arange(self.size, dtype=np.int32)

    @property
    def fresh(self) -> Bool[Array, " size"] | bool:
        """Which rows no earlier tile has held."""
        return True if self.first_fresh is None else self.rows >= self.first_fresh


def tile_rows(width: int) -> int:
    """How many rows fit the L2 cache, if a pass holds about `width` numbers for each."""
    return int(np.clip(2**17 // width, 128, 4096))


def _balanced(n: int, size: int) -> int:
    if not on_cpu():
        size *= 2**10
    if n <= 2 * size:
        return n
    # Whole vectors, but no power of 2, whose columns would compete for lines of the cache.
    return 64 * (-(-n // (64 * round(n / size))) | 1)


def over_tiles(
    visit: Callable[[Any, Tile], tuple[PyTree, PyTree]],
    shared: PyTree,
    n: int,
    size: int,
    merge: Callable[[Any, Any], Any] | None = None,
) -> tuple[Any, Any]:
    """Run `visit(shared, tile)` on n rows, about `size` at a time.

    It returns a summary of the tile's fresh rows, which `merge` combines, and arrays with an entry
    for each row. Zeros must be the summary of no rows.
    """
    count = 1 if transforming() else min(CORES * math.ceil(n / CORES / _MOST_ROWS), n)
    length = -(-n // count)
    span = partial(_span, visit=visit, merge=merge, length=length, size=_balanced(length, size))
    if count == 1:
        return span(shared, None)
    summaries, entries = [None] * count, Collector(n)

    def run(i: int) -> None:
        start = min(i * length, n - length)
        summary, parts = span(shared, np.array([start, i * length], np.int32))
        summaries[i] = jax.block_until_ready(summary)
        entries.put(start, parts)

    in_threads(run, range(count))
    return _merged(summaries, merge=merge), entries.whole


@kernel
def _merged(summaries: list, *, merge: Callable | None) -> Any:
    return None if merge is None else reduce(merge, summaries)


@kernel
def _span(
    shared: PyTree,
    ends: Int[Array, " 2"] | None,
    *,
    visit: Callable,
    merge: Callable | None,
    length: int,
    size: int,
) -> tuple[Any, Any]:
    """`length` rows, from the first of the `ends`; they are fresh from the second."""
    first, fresh = (0, None) if ends is None else ends
    if size == length:
        return visit(shared, Tile(first, size, fresh))
    overlaps = fresh is not None or length % size > 0

    def add(i: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        offset = jnp.minimum(i * size, length - size)
        first_fresh = jnp.maximum(first + i * size, 0 if fresh is None else fresh)
        summary, entries = visit(
            shared, Tile(first + offset, size, first_fresh if overlaps else None)
        )
        place = partial(lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
        return merge and merge(state[0], summary), jax.tree.map(place, state[1], entries)

    summary, entries = jax.eval_shape(lambda: visit(shared, Tile(0, size)))
    blank = (
        jax.tree.map(jnp.zeros_like, summary),
        jax.tree.map(lambda a: jnp.zeros((length, *a.shape[1:]), a.dtype), entries),
    )
    return lax.fori_loop(np.int32(0), np.int32(-(-length // size)), add, blank)
