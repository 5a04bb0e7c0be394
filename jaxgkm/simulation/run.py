"""Running a study: chunks of replicates on every core, summarised as they finish."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from itertools import product
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from jaxgkm._numerics import batching, checks
from jaxgkm._numerics.precision import eager_float64, is_traced
from jaxgkm._numerics.printing import progress_bar
from jaxgkm.error_rates import Match, as_match, require_orderable
from jaxgkm.methods.base import Method, require_method
from jaxgkm.methods.fitting import require_room
from jaxgkm.simulation import engine
from jaxgkm.simulation.moments import Moments
from jaxgkm.simulation.scenario import Scenario
from jaxgkm.simulation.study import Study

# Replicates are summarised in blocks of a fixed length, so that no sum depends on the chunk size.
_BLOCK = 2**16
# A replicate's number seeds it, and JAX folds 32 bits into a key.
_MOST_REPLICATES = 2**32 - _BLOCK
_MOST_CHUNKS = 16


def simulate(
    methods: Mapping[Any, Method],
    scenarios: Mapping[Any, Scenario],
    n: int,
    replicates: int,
    key: PRNGKeyArray,
    dtype: DTypeLike = np.float64,
    progress: bool | None = None,
    *,
    statistics: Mapping[str, engine.Statistic] | None = None,
    match: Match | None = None,
    keep_values: bool = False,
    chunk_size: int | None = None,
) -> Study:
    """Fit every method to the same samples from every scenario, and score it.

    Replicate i depends on the key and on i alone, and takes the same random numbers in every
    scenario. A replicate whose fit fails or does not converge is counted,
    and left out of the means.

    Args:
        methods: Methods, by name.
        scenarios: Scenarios, by name.
        n: The rows in each sample.
        replicates: The samples from each scenario.
        key: A JAX random key.
        dtype: float64, or float32, which is faster.
        progress: Whether to show a progress bar. By default it appears after five seconds.
        statistics: JAX functions (fit, sample) ↦ one number, by name, to report besides
            `training_error` and `test_error`.
        match: How clusters are paired with groups, as for `error_rate`.
        keep_values: Keep each replicate's statistics, in `Study.values`.
        chunk_size: The replicates in each compiled step. It changes no number.
    """
    n, replicates = checks.as_count("n", n, 1), checks.as_count("replicates", replicates, 1)
    statistics = dict(statistics or {})
    _check_study(methods, scenarios, statistics, n, replicates)
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, but is {np.dtype(dtype)}")
    size = None if chunk_size is None else min(checks.as_count("chunk_size", chunk_size, 1), _BLOCK)
    names = (*engine.BUILT_IN, *statistics)
    shape = len(methods), len(names)
    values = np.empty((len(scenarios), *shape, replicates)) if keep_values else None
    first, second = np.triu_indices(len(methods), 1)
    means = [Moments(shape) for _ in scenarios]
    differences = [Moments((len(first), len(names))) for _ in scenarios]

    bar = progress_bar(len(scenarios) * replicates, "replicates", progress)
    with eager_float64(), bar:
        key = checks.as_key(key)
        # Preparing them all first finds a bad scenario before any time is spent.
        steps = [
            _prepare(
                list(methods.values()), statistics, scenario, key, n, size, np.dtype(dtype), match
            )
            for scenario in scenarios.values()
        ]
        for row, (step, design) in enumerate(steps):
            for start in range(0, replicates, _BLOCK):
                block = np.empty((*shape, min(_BLOCK, replicates - start)))
                _fill(block, step, start, design, bar)
                means[row].add(block)
                differences[row].add(block[first] - block[second])
                if values is not None:
                    values[row, ..., start : start + _BLOCK] = block

    mean, se, n_failed = _summary(means, replicates)
    if n_failed.any():
        message = (
            f"up to {n_failed.max()} of {replicates} replicates failed, and are not in the means"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    paired = _summary(differences, replicates)
    return Study(
        tuple(scenarios), tuple(methods), names, n, replicates, mean, se, n_failed, paired, values
    )


def _check_study(
    methods: Mapping[Hashable, Method],
    scenarios: Mapping[Hashable, Scenario],
    statistics: Mapping[str, engine.Statistic],
    n: int,
    replicates: int,
) -> None:
    """Raise for a study that cannot run."""
    for name, named in ("methods", methods), ("scenarios", scenarios):
        if not isinstance(named, Mapping) or not named:
            raise ValueError(f"{name} must be a dict from names to {name}, with at least one")
    for label, scenario in scenarios.items():
        if not isinstance(scenario, Scenario):
            raise ValueError(
                f"scenarios[{label!r}] must be a Scenario; wrap a model as Scenario(F)"
            )
    for label, method in methods.items():
        require_method(f"methods[{label!r}]", method)
    if is_traced((list(methods.values()), list(scenarios.values()))):
        raise ValueError("simulate runs its own loop, so it cannot be under jit, vmap or grad")
    if taken := set(statistics) & set(engine.BUILT_IN):
        raise ValueError(f"statistic {taken.pop()!r} is built in; give yours another name")
    if replicates > _MOST_REPLICATES:
        raise ValueError(f"replicates must be at most {_MOST_REPLICATES}, but is {replicates}")


def _prepare(
    methods: list[Method],
    statistics: Mapping[str, engine.Statistic],
    scenario: Scenario,
    key: PRNGKeyArray,
    n: int,
    size: int | None,
    dtype: np.dtype,
    match: Match | None,
) -> tuple[Callable[[range], np.ndarray], engine.Design]:
    p = scenario.F.dimension
    require_room(f"a study of n = {n:,} and p = {p}", batching.CORES * (size or 1), n, 24 * p)
    match, solvers = (
        as_match(match, p),
        [m._solver(n, p, None, scenario.F.n_groups) for m in methods],
    )
    for method, model in product(methods, (scenario.F, scenario.test)) if match == "order" else ():
        if not method.supervised:
            require_orderable(model, method.k)
    own = min(solver.chunk_size(n, p) for solver in solvers)
    # A call of several chunks spreads its cost, but one of searches is long enough as it is.
    chunks = _MOST_CHUNKS if own >= batching.chunk_size(n) else 1
    design = engine.Design(n, size or min(own, batching.chunk_size(n)), chunks, dtype, match)
    return engine.stepper(solvers, statistics, scenario, key, design), design


def _fill(
    block: np.ndarray,
    step: Callable[[range], np.ndarray],
    start: int,
    design: engine.Design,
    bar: tqdm,
) -> None:
    """Write the statistics of the replicates from `start` on along the block's last axis."""
    replicates = range(start, start + block.shape[-1])

    def run(part: slice) -> None:
        block[..., part] = step(replicates[part])
        with bar.get_lock():
            bar.update(len(replicates[part]))

    batching.in_threads(run, batching.share_out(len(replicates), design.size, design.chunks))


def _summary(rows: list[Moments], replicates: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    failures = replicates - np.stack([row.count for row in rows])
    return np.stack([row.mean for row in rows]), np.stack([row.se for row in rows]), failures
