"""Running a compiled function over many rows, in chunks that fit the cache."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
    return max(8 * (2**16 // n // 8), min(16, max(1, 2**22 // n)))


def in_threads(task: Callable[[int], None], items: Sequence[int]) -> None:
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

    helpers = min(os.cpu_count() or 1, len(items)) - 1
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

    # The first chunk runs alone: it compiles, and gives the shapes of the results.
    leaves, structure = jax.tree.flatten(function(padded(rows[:size], size, np)))
    results = [np.empty((count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]

    def store(start: int, leaves: list[Any]) -> None:
        for result, leaf in zip(results, leaves, strict=True):
            result[start : start + size] = np.asarray(leaf)[: count - start]

    def run(start: int) -> None:
        store(start, jax.tree.leaves(function(padded(rows[start : start + size], size, np))))

    store(0, leaves)
    in_threads(run, range(size, count, size))
    return structure.unflatten(results)
