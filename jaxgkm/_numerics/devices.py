"""The devices that work is spread over, and what the hosts of a cluster exchange."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

_AXIS = "replicates"


def local_devices() -> list[Any]:
    """All of this host's, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def on_cpu() -> bool:
    """It chooses layouts and sizes only, so that any program lowers for any platform."""
    return local_devices()[0].platform == "cpu"


def device_memory() -> int:
    """The bytes that JAX may take on an accelerator."""
    return local_devices()[0].memory_stats()["bytes_limit"]


def local_mesh() -> Mesh | None:
    devices = local_devices()
    return Mesh(devices, (_AXIS,)) if len(devices) > 1 else None


def sharded[T](function: Callable[[Any, Any], T], mesh: Mesh | None) -> Callable[[Any, Any], T]:
    """`function(shared, rows)`, with the first axis of the rows and results split over the mesh."""
    if mesh is None:
        return function
    split = PartitionSpec(_AXIS)
    specs = PartitionSpec(), split
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)


def on_each_device[T](tree: T, mesh: Mesh | None) -> T:
    """Copied once, where every call would otherwise copy it again."""
    if mesh is None:
        return tree if on_cpu() else jax.device_put(tree)
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def with_smaller_chunks[T](attempt: Callable[[int], T], size: int) -> T:
    """`attempt(size)`, halving the size for as long as the device runs out of memory."""
    try:
        return attempt(size)
    except jax.errors.JaxRuntimeError as error:
        if size == 1 or "RESOURCE_EXHAUSTED" not in str(error):
            raise
    return with_smaller_chunks(attempt, size // 2)


def host_count() -> int:
    """The processes that share a job. Under `jax.default_device` each works alone."""
    return jax.process_count() if jax.default_device.value is None else 1


def host_index() -> int:
    return jax.process_index() % host_count()


def share(replicates: range, index: int, count: int) -> range:
    """One of `count` parts of equal length, the last of which may run past the end."""
    length = -(-len(replicates) // count)
    return range(replicates.start + index * length, replicates.start + (index + 1) * length)


def from_each_host(tree: PyTree) -> PyTree:
    """Every host's arrays, along a new first axis. All must call it, and all wait."""
    if host_count() == 1:
        return jax.tree.map(lambda a: np.asarray(a)[None], tree)
    return multihost_utils.process_allgather(tree)
