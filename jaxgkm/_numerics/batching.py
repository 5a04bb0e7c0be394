"""Running compiled code over many rows: in chunks that fit the cache, on every core."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.sharding import Mesh
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxgkm._numerics.devices import device_memory, on_cpu, on_each_device, sharded
from jaxgkm._numerics.fusion import outermost_jit
from jaxgkm._numerics.precision import FOR_ROWS, ONE_CORE_EACH, prepared, transforming
from jaxgkm._numerics.threads import in_threads, share_out


def chunk_size(n: int, values: int = 2**16) -> int:
    """How many samples of n numbers to work on at a time."""
    if not on_cpu():
        # Room for three calls at once, each of which holds some twenty arrays.
        return 1 << int(np.clip(math.log2(device_memory() / 512 / n), 0, 17))
    # About that many values fit the L2 cache. While memory allows, fill the vector lanes too.
    return max(min(512, 8 * (values // n // 8)), min(16, max(1, 2**22 // n)))


def enough_for(count: int, devices: int) -> int:
    """A chunk size that holds each device's share. Similar counts get one, and so one program."""
    return 1 << ((count - 1) // devices).bit_length()


def each_sample(function: Callable[[Any, Any], PyTree], shared: PyTree, samples: PyTree) -> PyTree:
    """`function(shared, sample)` along the leading axis. It has no derivative.

    On the CPU they take turns, under a caller's `vmap` too, so each loops only as long as it must.
    """
    if not on_cpu():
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
    mesh: Mesh | None = None,
) -> PyTree:
    """Apply `kernel(shared, chunk)`, which keeps the leading axis, to `size` rows at a time.

    Each device of a `mesh` takes so many.
    """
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

    leaves, length = on_each_device(leaves, mesh), size * (mesh.size if mesh else 1)

    def run(start: int) -> None:
        chunk = jax.tree.map(lambda a: _chunk(a[start : start + length], length), rows)
        results.put(start, loop(leaves, chunk, kernel, form, size, mesh))

    in_threads(run, range(0, count, length))
    return results.whole


def map_points(kernel: Callable[[PyTree, Array], PyTree], shared: PyTree, x: Array) -> PyTree:
    """`map_chunks` for a user's points. Nearby counts share a program, and many use every core."""
    most = max(1, (2**16 if on_cpu() else 2**22) // max(4, x.size // len(x)))
    size = min(most, max(64, enough_for(len(x), 1)))
    return map_chunks(kernel, prepared(shared), x, size, of_samples=True)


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
    if len(rows) == length and not on_cpu():
        return rows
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


def _on_mesh(
    leaves: list, rows: PyTree, kernel: Callable, form: PyTreeDef, size: int, mesh: Mesh | None
) -> PyTree:
    return sharded(partial(_loop, kernel=kernel, form=form, size=size), mesh)(leaves, rows)


_nested_loop = jax.jit(_loop, static_argnums=(2, 3, 4))
_outer_loop = outermost_jit(_on_mesh, ONE_CORE_EACH, static_argnums=(2, 3, 4, 5))
_samples_loop = outermost_jit(_on_mesh, FOR_ROWS, static_argnums=(2, 3, 4, 5))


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
