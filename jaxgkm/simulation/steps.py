"""Running a study's compiled steps: on every core, device and host, a round at a time."""

from collections.abc import Generator, Mapping
from functools import partial
from itertools import product

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxgkm._numerics import batching, checks, devices
from jaxgkm._numerics.precision import prepared
from jaxgkm._numerics.threads import CORES, in_rounds, share_out
from jaxgkm.error_rates import Match, as_match, require_orderable
from jaxgkm.methods.base import Method
from jaxgkm.methods.fitting import require_room
from jaxgkm.simulation import engine
from jaxgkm.simulation.scenario import Scenario

_MOST_CHUNKS, _LARGEST_CHUNK = 16, 2**17
# About what a chunk takes for each number that it draws.
_BYTES = 80


class Step:
    """One scenario's program, from any replicates to their statistics."""

    def __init__(
        self,
        methods: list[Method],
        statistics: Mapping[str, engine.Statistic],
        scenario: Scenario,
        key: PRNGKeyArray,
        n: int,
        dtype: np.dtype,
        match: Match | None,
    ) -> None:
        p, groups = scenario.F.dimension, scenario.F.n_groups
        require_room(f"a study of n = {n:,} and p = {p}", CORES, n, 24 * p)
        match, solvers = as_match(match, p), [m._solver(n, p, None, groups) for m in methods]
        for method, model in product(methods, (scenario.F, scenario.test)):
            if match == "order" and not method.supervised:
                require_orderable(model, method.k)
        source, fits_float32 = scenario._source(n)
        self.statistics = [
            [
                engine.staged(statistic, name, solver, source.F, n)
                for name, statistic in statistics.items()
            ]
            for solver in solvers
        ]
        # Flattened once, since a step takes only milliseconds.
        leaves, self.form = jax.tree.flatten((solvers, prepared(self.statistics), source, key))
        self.mesh = devices.local_mesh()
        self.leaves = devices.on_each_device(leaves, self.mesh)
        self.devices = len(devices.local_devices())

        own, most = min(solver.chunk_size(n, p) for solver in solvers), batching.chunk_size(n)
        # A call of several chunks spreads its cost, but one of searches is long enough as it is.
        chunks = _MOST_CHUNKS if own >= most and devices.on_cpu() else 1
        dtype = dtype if fits_float32 else np.dtype(np.float64)
        self.design = engine.Design(n, min(own, most), chunks, dtype, match)
        self.room = min(_LARGEST_CHUNK, checks.MEMORY // (CORES * n * p * _BYTES))

    def resize(self, size: int) -> None:
        self.design = self.design._replace(size=int(max(1, min(size, self.room))))

    def __call__(self, replicates: range) -> Float[np.ndarray, "methods statistics m"]:
        return devices.with_smaller_chunks(partial(self._in_chunks, replicates), self.design.size)

    def _in_chunks(self, replicates: range, size: int) -> np.ndarray:
        self.resize(min(size, self.design.size))
        design, parts = self.design, []
        length = design.size * design.chunks * self.devices
        for start in range(0, len(replicates), length):
            part = replicates[start : start + length]
            shares = [devices.share(part, i, self.devices) for i in range(self.devices)]
            each = len(shares[0])
            spans = np.array([(own.start, -(-each // design.size)) for own in shares], np.uint32)
            results = np.asarray(engine.step(self.leaves, spans, self.form, design, self.mesh))
            parts.append(_joined(results[..., :each], len(part)))
        return _joined(parts, len(replicates))


def rounds(
    steps: list[Step], replicates: range
) -> Generator[Float[np.ndarray, "scenarios methods statistics m"]]:
    """The statistics of the next replicates of all the scenarios, which every host gets."""
    size, chunks = max(s.design.size for s in steps), max(s.design.chunks for s in steps)
    hosts, size = devices.host_count(), size * steps[0].devices
    threads = CORES if devices.on_cpu() and steps[0].devices == 1 else 1
    # Hosts may differ in their cores and devices, but must cut the replicates alike.
    length = int(devices.from_each_host(size * chunks * threads).sum())
    starts = range(0, len(replicates), length)

    def tasks(start: int) -> list:
        own = devices.share(replicates[start : start + length], devices.host_index(), hosts)
        parts = share_out(len(own), size, chunks, threads)
        return [partial(step, own[part]) for step in steps for part in parts]

    with in_rounds(map(tasks, starts)) as finished:
        for start, results in zip(starts, finished, strict=True):
            each = len(results) // len(steps)
            own = np.stack([_joined(results[i : i + each]) for i in range(0, len(results), each)])
            yield _joined(devices.from_each_host(own), len(replicates) - start)[..., :length]


def _joined(parts: list[np.ndarray] | np.ndarray, count: int | None = None) -> np.ndarray:
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1))[..., :count]
