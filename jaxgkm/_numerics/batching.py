"""Running a compiled function over many rows, in chunks that fit the cache."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxgkm._numerics.precision import eager_float64, transforming


def chunk_size(n: int) -> int:
    """How many samples of n rows to work on at a time."""
    if jax.default_backend() != "cpu":
        return max(1, 2**24 // n)
    # A chunk should fit the L2 cache, and fill the vector lanes while memory allows.
    return max(min(512, 8 * (2**16 // n // 8)), min(16, max(1, 2**22 // n)))


def _cores() -> int:
    return os.cpu_count() or 1


def share_out(count: int, size: int, most: int) -> list[slice]:
    """Cut `count` rows into tasks of up to `most` chunks, as many for each core."""
    chunks = math.ceil(count / size)
    tasks = min(chunks, _cores() * math.ceil(chunks / most / _cores()))
    ends = [size * (chunks * task // tasks) for task in range(tasks + 1)]
    return [slice(*pair) for pair in pairwise(ends)]


def in_threads(task: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Run `task` on each item, on every core: XLA runs a loop of small kernels on one."""
    pending = iter(items)

    def work() -> None:
        with eager_float64():
            try:
                for item in pending:
                    task(item)
            finally:
                # After an error or Ctrl-C, leave the other threads nothing to do.
                list(pending)

    helpers = min(_cores(), len(items)) - 1
    with ThreadPoolExecutor(max(helpers, 1)) as pool:
        running = [pool.submit(work) for _ in range(helpers)]
        work()
        for future in running:
            future.result()


def map_chunks(function: Callable[[Any], PyTree], rows: Any, size: int) -> PyTree:
    """Apply `function`, which keeps the leading axis, to `size` rows at a time.

    A short chunk is padded, so that a new number of rows compiles nothing.
    """
    count = len(rows)

    def padded(chunk: Any, length: int, xp: Any) -> Any:
        widths = [(0, length - len(chunk))] + [(0, 0)] * (chunk.ndim - 1)
        return chunk if len(chunk) == length else xp.pad(chunk, widths, mode="edge")

    if transforming():
        if count <= size:
            return function(rows)
        chunks = padded(rows, count + -count % size, jnp).reshape(-1, size, *rows.shape[1:])
        stacked = jax.lax.map(function, chunks)
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:count], stacked)

    results, allocating = [], threading.Lock()

    def run(start: int) -> None:
        chunk = function(padded(rows[start : start + size], size, np))
        with allocating:
            if not results:
                results.append(jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), chunk))
        for result, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(chunk), strict=True):
            result[start : start + size] = np.asarray(leaf)[: count - start]

    in_threads(run, range(0, count, size))
    return results[0]


def in_float64(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Run a function of float32 rows with x64 on, under a caller's transformation that has it off.

    A transformation rebuilds what it meets without x64, so the function is sealed: it has no
    derivative, and `vmap` only adds rows. It must return 32-bit arrays that lead with the rows.
    """

    @jax.custom_batching.custom_vmap
    def sealed(*arrays: Any) -> PyTree:
        with jax.enable_x64(True):
            return jax.jit(function)(*arrays)

    @sealed.def_vmap
    def _(size: int, batched: Any, *arrays: Any) -> tuple[PyTree, PyTree]:
        def merged(array: Any, is_batched: bool) -> Any:
            array = array if is_batched else jnp.broadcast_to(array, (size, *array.shape))
            return array.reshape(-1, *array.shape[2:])

        result = sealed(*jax.tree.map(merged, list(arrays), list(batched)))
        result = jax.tree.map(lambda a: a.reshape(size, -1, *a.shape[1:]), result)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *arrays: sealed(*jax.lax.stop_gradient(arrays))
