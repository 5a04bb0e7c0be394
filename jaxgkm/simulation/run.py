"""`simulate`: checking a study, and summarising its replicates as they finish."""

import warnings
from collections.abc import Hashable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from jaxgkm._numerics import checks, devices
from jaxgkm._numerics.batching import enough_for
from jaxgkm._numerics.precision import eager_float64, is_traced
from jaxgkm._numerics.printing import progress_bar
from jaxgkm._numerics.recipes import Recipe, digest, recipe_of, require_same_on_each_host
from jaxgkm.error_rates import Match
from jaxgkm.methods.base import Method, require_method
from jaxgkm.simulation import engine
from jaxgkm.simulation.checkpoint import Checkpoint
from jaxgkm.simulation.scenario import Scenario
from jaxgkm.simulation.steps import Step, rounds
from jaxgkm.simulation.storage import File, plain
from jaxgkm.simulation.study import Study
from jaxgkm.simulation.tally import Tally

# A replicate's number seeds it, and JAX folds 32 bits into a key.
_MOST_REPLICATES = 2**32 - 2**16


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
    checkpoint: File | None = None,
) -> Study:
    """Fit every method to the same samples from every scenario, and score it.

    Replicate i depends on the key and on i alone, and takes the same random numbers in every
    scenario. A replicate whose fit fails or does not converge is counted, and left out of the
    means. Replicates are spread over all the cores and devices, and over the processes joined by
    `jax.distributed`, each of which must make the same call and gets the whole result.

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
        chunk_size: The most replicates in each compiled step. It changes no number.
        checkpoint: A file in which progress is saved about once a second. If it exists the study
            goes on from there, even if it was finished with fewer replicates.
    """
    n, replicates = checks.as_count("n", n, 1), checks.as_count("replicates", replicates, 1)
    statistics = dict(statistics or {})
    _check_study(methods, scenarios, statistics, n, replicates)
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, but is {np.dtype(dtype)}")
    size = None if chunk_size is None else checks.as_count("chunk_size", chunk_size, 1)
    saver = None if checkpoint is None else Checkpoint(checkpoint)

    with eager_float64():
        key, dtype = checks.as_key(key), np.dtype(dtype)
        # Preparing them all first finds a bad scenario before any time is spent.
        steps = [
            Step(list(methods.values()), statistics, scenario, key, n, dtype, match)
            for scenario in scenarios.values()
        ]
        for step in steps if size or not devices.on_cpu() else ():
            step.resize(min(size or step.design.size, enough_for(replicates, step.devices)))
        names = tuple(scenarios), tuple(methods), (*engine.BUILT_IN, *statistics)
        tally = Tally.empty(*map(len, names))
        recipe = _recipe(methods, scenarios, list(statistics), steps, key, dtype)
        study = Study(*names, n, 0, tally.pending if keep_values else None, tally, recipe)
        job = {"key": key, "n": n, "replicates": replicates, "the study": list(recipe.items())}
        done = None
        try:
            study = saver.resumed(study, replicates) if saver else study
            done = bool(saver), study.replicates
        finally:
            # Even a host that cannot read the checkpoint must answer, or the others would wait.
            reading = {"the checkpoint, which all must be able to read": done}
            require_same_on_each_host("simulate", job | reading)
        study = _extended(study, steps, replicates, saver, progress)

    if failures := study.n_failed.max():
        message = f"up to {failures} of {replicates} replicates failed, and are not in the means"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return study


def _extended(
    study: Study,
    steps: list[Step],
    replicates: int,
    saver: Checkpoint | None,
    progress: bool | None,
) -> Study:
    values, left = None, range(study.replicates, replicates)
    if study.values is not None:
        shape = *study.values.shape[:-1], replicates
        checks.require_memory("keep_values", 8.0 * np.prod(shape), "keep fewer, or none")
        values = np.empty(shape)
        values[..., : study.replicates] = study.values
    bar = progress_bar(len(steps) * len(left), "replicates", progress)
    with bar, closing(rounds(steps, left)) as results:
        for block in results:
            done = study.replicates + block.shape[-1]
            if values is not None:
                values[..., study.replicates : done] = block
            kept = None if values is None else values[..., :done]
            study = replace(study, replicates=done, values=kept, _tally=study._tally.added(block))
            if saver:
                saver.update(study, last=done == replicates)
            bar.update(len(steps) * block.shape[-1])
    # No host may go on to read the checkpoint before the first has written it.
    devices.from_each_host(0)
    return study


def _recipe(
    methods: Mapping[Hashable, Method],
    scenarios: Mapping[Hashable, Scenario],
    statistics: list[str],
    steps: list[Step],
    key: PRNGKeyArray,
    dtype: np.dtype,
) -> Recipe:
    """Whatever else a replicate's numbers depend on, besides n."""
    settings: dict[str, Any] = {"key": key, "dtype": dtype.name}
    settings |= {f"methods[{plain(name)!r}]": method for name, method in methods.items()}
    for (name, scenario), step in zip(scenarios.items(), steps, strict=True):
        path = f"scenarios[{plain(name)!r}]"
        settings |= {path: scenario, f"{path}.match": step.design.match}
    for i, name in enumerate(statistics):
        traces = recipe_of({"": [own[i] for step in steps for own in step.statistics]})
        settings[f"statistics[{name!r}]"] = f"function {digest(traces.values())}"
    return recipe_of(settings)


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
