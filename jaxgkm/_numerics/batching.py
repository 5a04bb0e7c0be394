"""Running compiled code over many rows: in chunks that fit the cache, on every core."""

import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxgkm._numerics.fusion import outermost_jit
from jaxgkm._numerics.precision import FOR_ROWS, ONE_CORE_EACH, eager_float64, transforming

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# Its threads start on first use and stay: new ones would double the time of a short batch.
_HELPERS = ThreadPoolExecutor(CORES, "jaxgkm")


def chunk_size(n: int, values: int = 2**16) -> int:
    """How many samples of n rows to work on at a time."""
    if jax.default_backend() != "cpu":
        return max(1, min(2**16, 2**24 // n))
    # About that many values fit the L2 cache. While memory allows, fill the vector lanes too.
    return max(min(512, 8 * (values // n // 8)), min(16, max(1, 2**22 // n)))


def share_out(count: int, size: int, most: int) -> list[slice]:
    """Cut `count` rows into tasks of up to `most` chunks, as many for each core."""
    chunks = math.ceil(count / size)
    tasks = min(chunks, CORES * math.ceil(chunks / most / CORES))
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

    helpers = [_HELPERS.submit(work) for _ in range(min(CORES, len(items)) - 1)]
    try:
        work()
    finally:
        # One that has not started is not needed, and in a forked process it never would.
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def each_sample(function: Callable[[Any, Any], PyTree], shared: PyTree, samples: PyTree) -> PyTree:
    """`function(shared, sample)` along the leading axis. It has no derivative.

    On the CPU they take turns, under a caller's `vmap` too, so each loops only as long as it must.
    """
    if jax.default_backend() != "cpu":
        return jax.vmap(function, in_axes=(None, 0))(shared, samples)
    one = partial(sequential_vmap(function), shared)
    if len(jax.tree.leaves(samples)[0]) > 1:
        return jax.lax.map(one, samples)
    return jax.tree.map(lambda a: a[None], one(jax.tree.map(lambda a: a[0], samples)))


def map_chunks(
    kernel: Callable[[PyTree, PyTree], PyTree],
    shared: PyTree,
    rows: PyTree,
    size: int,
    of_samples: bool = False,
) -> PyTree:
    """Apply `kernel(shared, chunk)`, which keeps the leading axis, to `size` rows at a time."""
    count = len(jax.tree.leaves(rows)[0])
    leaves, form = jax.tree.flatten(shared)
    if transforming():
        size = min(size, count)

        def padded(a: Any) -> Array:
            return jnp.pad(a, [(0, -count % size)] + [(0, 0)] * (a.ndim - 1), mode="edge")

        results = _nested_loop(leaves, jax.tree.map(padded, rows), kernel, form, size)
        return jax.tree.map(lambda result: result[:count], results)

    # Until a block this large has been freed, glibc gives each chunk's memory back to the system,
    # and faulting it in again doubles a short call. This one is never touched.
    np.empty(2**24, np.uint8)
    results, loop = Collector(count), _samples_loop if of_samples else _outer_loop

    def run(start: int) -> None:
        chunk = jax.tree.map(lambda a: _chunk(a[start : start + size], size), rows)
        results.put(start, loop(leaves, chunk, kernel, form, size))

    in_threads(run, range(0, count, size))
    return results.whole


class Collector:
    """Arrays of `count` rows, which threads fill in parts."""

    def __init__(self, count: int) -> None:
        self.count, self.allocating = count, threading.Lock()
        self.whole: PyTree = None

    def put(self, start: int, parts: PyTree) -> None:
        with self.allocating:
            if self.whole is None:
                self.whole = jax.tree.map(
                    lambda a: aligned((self.count, *a.shape[1:]), a.dtype), parts
                )
        for whole, part in zip(jax.tree.leaves(self.whole), jax.tree.leaves(parts), strict=True):
            whole[start : start + len(part)] = np.asarray(part)[: self.count - start]


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """XLA uses such an array in place. Any other it copies, and runs, on threads of its own."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def aligned_copy(rows: Any) -> np.ndarray:
    """Made on every core."""
    rows = np.asarray(rows)
    copy = aligned(rows.shape, rows.dtype)
    in_threads(lambda part: np.copyto(copy[part], rows[part]), share_out(len(rows), 1, len(rows)))
    return copy


def _chunk(rows: np.ndarray, length: int) -> np.ndarray:
    """An aligned copy, padded to `length` so that it compiles nothing new."""
    copy = aligned((length, *rows.shape[1:]), rows.dtype)
    copy[: len(rows)], copy[len(rows) :] = rows, rows[-1]
    return copy


def _loop(leaves: list, rows: PyTree, kernel: Callable, form: PyTreeDef, size: int) -> PyTree:
    function, count = (
        partial(kernel, jax.tree.unflatten(form, leaves)),
        len(jax.tree.leaves(rows)[0]),
    )
    if count == size:
        return function(rows)
    stacked = jax.lax.map(function, jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), rows))
    return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), stacked)


_nested_loop = jax.jit(_loop, static_argnums=(2, 3, 4))
_outer_loop = outermost_jit(_loop, ONE_CORE_EACH, static_argnums=(2, 3, 4))
_samples_loop = outermost_jit(_loop, FOR_ROWS, static_argnums=(2, 3, 4))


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
