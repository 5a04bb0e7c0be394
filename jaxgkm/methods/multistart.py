"""The one multistart search: many short runs, the best of them finished, then variations on those.

It knows nothing of what is searched, so every method shares it, on data and on distributions.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxgkm._numerics.sorting import first_least, ranks

# The rank in the pool of the minimum that each variation starts from, in turn.
_PARENTS = (0, 1, 2, 0, 3, 4, 5, 0)


class Effort(NamedTuple):
    """How hard to search. All but `kept` may be traced."""

    starts: Any
    short: Any  # the steps from each start
    kept: int  # the distinct results that are then run to convergence
    steps: Any  # the most steps of such a run
    patience: Any = None  # the variations that may fail in a row, if any are made

    @property
    def runs(self) -> Any:
        """The most that there can be."""
        return self.starts + self.kept + (0 if self.patience is None else 3 * self.patience)


class Minimum(NamedTuple):
    """Where a run ended."""

    theta: PyTree
    objective: Float[Array, ""]


class Problem(ABC):
    """What is searched. Its random choices depend on the number of the run."""

    @property
    @abstractmethod
    def blank(self) -> PyTree:
        """Parameters of the right form."""

    @property
    @abstractmethod
    def noise(self) -> float:
        """The share of the objective within which two runs are equally good."""

    @abstractmethod
    def seed(self, run: Int[Array, ""], best: Minimum) -> PyTree: ...

    @abstractmethod
    def vary(self, run: Int[Array, ""], parent: Minimum) -> PyTree: ...

    @abstractmethod
    def descend(self, theta: PyTree, steps: Int[Array, ""], bar: Float[Array, ""]) -> Minimum:
        """It may give up if it has no hope of going below the `bar`."""

    @abstractmethod
    def same(self, theta: PyTree, other: PyTree) -> Bool[Array, ""]:
        """Whether two runs are in one basin."""


class Pool(NamedTuple):
    """The best distinct minima, in no order. An empty place has an infinite objective."""

    minima: Minimum
    starts: Int[Array, " kept"]  # that led to each
    finished: Bool[Array, " kept"]

    @staticmethod
    def empty(blank: PyTree, size: int) -> "Pool":
        minimum = Minimum(blank, jnp.asarray(np.inf, float))
        minima = jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape)), minimum)
        return Pool(minima, jnp.zeros(size, np.int32), jnp.zeros(size, bool))

    @staticmethod
    def of(minima: Minimum, size: int) -> "Pool":
        """Of stacked minima, and empty places."""
        count = len(minima.objective)
        empty = Pool.empty(jax.tree.map(lambda a: a[0], minima.theta), size)
        return empty._replace(
            minima=jax.tree.map(lambda a, b: a.at[:count].set(b), empty.minima, minima)
        )

    def reopened(self, count: Any) -> "Pool":
        """Its best few, for another search to resume in order and before any of its own starts."""
        values = self.minima.objective
        place = ranks(values)
        first = jnp.where(values < np.inf, -np.finfo(values.dtype).max / (4 + place), np.inf)
        minima = self.minima._replace(objective=jnp.where(place < count, first, np.inf))
        return Pool(minima, self.starts, jnp.zeros_like(self.finished))

    @property
    def best(self) -> Int[Array, ""]:
        return first_least(self.minima.objective)

    def at(self, place: Any) -> Minimum:
        return jax.tree.map(lambda leaf: leaf[place], self.minima)


def _first(chosen: Bool[Array, " m"]) -> Int[Array, ""]:
    return jnp.where(chosen, jnp.arange(len(chosen), dtype=np.int32), len(chosen) - 1).min()


def _admitted(problem: Problem, pool: Pool, found: Minimum, starts: Array, finished: Array) -> Pool:
    """`found` joins a minimum of its own basin, or else replaces the worst, if it is better."""
    values = pool.minima.objective
    twins = jax.vmap(partial(problem.same, found.theta))(pool.minima.theta) & (values < np.inf)
    here = jnp.arange(len(values)) == jnp.where(twins.any(), _first(twins), first_least(-values))
    better = here & (found.objective < values)

    def put(new: Array, old: Array) -> Array:
        return jnp.where(better.reshape(-1, *[1] * new.ndim), new[None], old)

    counts = jnp.where(here & twins, pool.starts + starts, put(starts, pool.starts))
    return Pool(jax.tree.map(put, found, pool.minima), counts, put(finished, pool.finished))


class _State(NamedTuple):
    pool: Pool
    run: Int[Array, ""]
    failures: Int[Array, ""]


def _waiting(pool: Pool) -> Bool[Array, " kept"]:
    return ~pool.finished & (pool.minima.objective < np.inf)


def multistart(problem: Problem, effort: Effort, pool: Pool | None = None) -> Pool:
    """Runs go one after another, so that each takes only the steps that it needs."""
    varies = effort.patience is not None

    def unfinished(state: _State) -> Array:
        wanted = _waiting(state.pool).any() | (varies and state.failures < effort.patience)
        return (state.run < effort.starts) | (wanted & (state.run < effort.runs))

    def attempt(state: _State) -> _State:
        pool, run, failures = state
        values, waiting = pool.minima.objective, _waiting(pool)
        seeding = run < effort.starts
        resuming = ~seeding & waiting.any()
        varying = ~seeding & ~resuming
        rank = jnp.where(varying, jnp.array(_PARENTS)[run % len(_PARENTS)], 0)
        rank = jnp.where(rank < (values < np.inf).sum(), rank, 0)
        place = jnp.where(
            resuming, first_least(jnp.where(waiting, values, np.inf)), _first(ranks(values) == rank)
        )
        sources = problem.seed, lambda _, own: own.theta, problem.vary
        theta = lax.switch(resuming + 2 * varying, sources[: 2 + varies], run, pool.at(place))

        leaving = resuming & (jnp.arange(effort.kept) == place)
        starts = jnp.where(resuming, pool.starts[place], seeding)
        minima = pool.minima._replace(objective=jnp.where(leaving, np.inf, values))
        bar = jnp.where(pool.finished, values, np.inf).min() if varies else np.inf
        steps = jnp.where(seeding, effort.short, effort.steps).astype(np.int32)
        found = problem.descend(theta, steps, jnp.asarray(bar))

        finished = ~seeding | (effort.short >= effort.steps)
        pool = _admitted(problem, pool._replace(minima=minima), found, starts, finished)
        improved = found.objective < values.min() - problem.noise * jnp.abs(values.min())
        return _State(pool, run + 1, jnp.where(improved, 0, failures + varying))

    pool = Pool.empty(problem.blank, effort.kept) if pool is None else pool
    return lax.while_loop(unfinished, attempt, _State(pool, jnp.int32(0), jnp.int32(0))).pool
