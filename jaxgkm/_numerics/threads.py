"""Calling compiled code from every core: XLA runs a loop of small kernels on one."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import Any

import jax

from jaxgkm._numerics.devices import on_cpu
from jaxgkm._numerics.precision import eager_float64

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
# Their threads start on first use and stay: new ones would double the time of a short batch.
_HELPERS = ThreadPoolExecutor(CORES, "jaxgkm")
# Two keep an accelerator busy while results are copied. More would only take its memory.
_FEEDERS = ThreadPoolExecutor(2, "jaxgkm")


def share_out(count: int, size: int, most: int, threads: int = CORES) -> list[slice]:
    """Cut `count` rows into tasks of up to `most` chunks, as many for each thread."""
    chunks = math.ceil(count / size)
    tasks = min(chunks, threads * math.ceil(chunks / most / threads))
    ends = [size * (chunks * task // tasks) for task in range(tasks + 1)]
    return [slice(*pair) for pair in pairwise(ends)]


def _submit[T](task: Callable[[], T]) -> Future[T]:
    device = jax.default_device.value

    def as_the_caller_would() -> T:
        with eager_float64(), jax.default_device(device):
            return task()

    return (_HELPERS if on_cpu() else _FEEDERS).submit(as_the_caller_would)


def _started(futures: Iterable[Future]) -> list[Future]:
    """Wait for those, and drop the rest, which in a forked process would never start."""
    started = [future for future in futures if not future.cancel()]
    wait(started)
    return started


def in_threads(task: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Run `task` on each item, in no set order."""
    pending = iter(items)

    def work() -> None:
        try:
            for item in pending:
                task(item)
        finally:
            # After an error or Ctrl-C, leave the other threads nothing to do.
            list(pending)

    helpers = [_submit(work) for _ in range(min(CORES, len(items)) - 1)]
    try:
        with eager_float64():
            work()
    finally:
        helpers = _started(helpers)
    for helper in helpers:
        helper.result()


@contextmanager
def in_rounds[T](rounds: Iterable[list[Callable[[], T]]]) -> Iterator[Iterator[list[T]]]:
    """The results of each list of tasks. The next list runs while the caller uses them."""
    queue: deque[list[tuple[Callable[[], T], Future[T]]]] = deque()

    def oldest() -> list[T]:
        results = [task() if future.cancel() else future.result() for task, future in queue[0]]
        queue.popleft()
        return results

    def finished() -> Iterator[list[T]]:
        for tasks in rounds:
            queue.append([(task, _submit(task)) for task in tasks])
            if len(queue) > 1:
                yield oldest()
        while queue:
            yield oldest()

    try:
        yield finished()
    finally:
        _started(future for _, future in chain(*queue))
