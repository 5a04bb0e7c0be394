"""TCLUST over a grid of k and one other setting: one program, and starts passed between cells."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from tqdm.auto import tqdm

from jaxgkm._numerics import checks
from jaxgkm._numerics.fusion import in_one_kernel
from jaxgkm._numerics.precision import eager_float64, precise
from jaxgkm._numerics.status import Status, failed, report, warn
from jaxgkm._numerics.threads import in_threads
from jaxgkm._numerics.tiles import kernel
from jaxgkm.distributions.sample import Sample
from jaxgkm.methods import GaussianFit, TClust
from jaxgkm.methods.base import key_or_default
from jaxgkm.methods.fitting import as_rows
from jaxgkm.methods.gaussian.concentration import Solution
from jaxgkm.methods.gaussian.fit import Rows
from jaxgkm.methods.gaussian.solver import KEPT, Found, Start
from jaxgkm.methods.mass import Mass
from jaxgkm.methods.multistart import Minimum, Pool
from jaxgkm.methods.tclust import Outcome, TClustSolver

# Each cell is searched from its neighbours on one side, and then on the other.
SWEEPS = 2


def as_sample(data: Any) -> Sample:
    """A copy, since a grid labels its rows only when asked to."""
    return jax.tree.map(np.array, as_rows(data, looping="a grid"))


def as_axis(name: str, values: Any) -> tuple:
    """Distinct and ascending."""
    values = np.atleast_1d(list(values) if np.iterable(values) else values)
    if values.ndim != 1 or not values.size:
        raise ValueError(f"{name} must be one number or a list of some, but is {values!r}")
    checks.as_real(name, values)
    # As decimals, so that float32 and `linspace` give the values that were meant.
    digits = np.finfo(values.dtype).precision - 1 if values.dtype.kind == "f" else None
    return tuple(sorted({float(f"{v:.{digits}g}") if digits else v for v in values.tolist()}))


def trimming_axis(alpha: Any, n_trimmed: Any, default: Iterable[float]) -> tuple[str, tuple]:
    if alpha is not None and n_trimmed is not None:
        raise ValueError("give alpha or n_trimmed, not both")
    if n_trimmed is not None:
        return "n_trimmed", as_axis("n_trimmed", n_trimmed)
    return "alpha", as_axis("alpha", default if alpha is None else alpha)


def place_of(name: str, value: Any, axis: tuple) -> int:
    (places,) = np.nonzero(np.isclose(axis, value, rtol=1e-6, atol=0))
    if not places.size:
        raise ValueError(f"{name} must be one of {axis}, but is {value}")
    return int(places[np.argmin(abs(np.take(axis, places) - value))])


class _Cell(NamedTuple):
    found: Found
    outcome: Outcome


@kernel
def _search(solver: TClustSolver, sample: Sample, key: PRNGKeyArray, warm: Minimum) -> _Cell:
    x = sample.x.reshape(len(sample.x), -1).astype(float)
    start = Start(solver.searcher.draws(key, *x.shape), Pool.of(warm, KEPT))
    return _Cell(*solver.search(x, sample.weights, start, sample.x.dtype))


@precise
@kernel
def _labelled(x: Array, weights: Any, solver: TClustSolver, cell: _Cell) -> GaussianFit:
    rows = x.reshape(len(x), -1).astype(float)
    return in_one_kernel(lambda: solver.labelled(rows, weights, *cell))


@kernel
def _log_certainty(x: Array, weights: Any, solver: TClustSolver, cell: _Cell) -> Array:
    mass = Mass.of(weights, len(x))
    rows = Rows.of(cell.outcome.rule, x.reshape(len(x), -1).astype(float), mixture=True)
    return mass.scale * (solver.kept(rows, mass)[0] * jnp.log(rows.posteriors.max(axis=1))).sum()


class Grid:
    """The best fit of each method. Those in a row have one k, which rises down the columns."""

    def __init__(self, methods: Sequence[Sequence[TClust]], sample: Sample) -> None:
        self.methods, self.sample = methods, Sample(sample.x, sample.weights)
        self.columns = sample.columns
        self.shape, room = (len(methods), len(methods[0])), methods[-1][0].k
        with eager_float64():
            self._solvers = {
                (i, j): methods[i][j]._solver(
                    len(sample.x), sample.dimension, sample.weights, room=room
                )
                for i, j in np.ndindex(self.shape)
            }
        self._cells: dict[tuple[int, ...], _Cell] = {}

    def search(self, key: PRNGKeyArray | None, bar: tqdm) -> None:
        """The cells of a diagonal do not depend on each other, and so share the cores."""
        (rows, columns), key = self.shape, key_or_default(key)

        def visit(task: tuple[int, int, int]) -> None:
            self._visit(*task, key)
            with bar.get_lock():
                bar.update()

        for side, diagonal in product((-1, 1), range(rows + columns - 1)):
            order = range(columns)[::-side]
            places = [(i, diagonal - i) for i in range(rows) if 0 <= diagonal - i < columns]
            in_threads(visit, [(i, order[j], side) for i, j in places[::-1]])
        self._report()

    def _visit(self, i: int, j: int, side: int, key: PRNGKeyArray) -> None:
        solver, own, fewer = (
            self._solvers[i, j],
            self._cells.get((i, j)),
            self._cells.get((i - 1, j)),
        )
        searcher, neighbours = solver.searcher, [fewer, self._cells.get((i, j + side))]
        if own is not None:
            briefly = replace(searcher, starts=np.int32(0), patience=searcher.patience // 4)
            solver = replace(solver, searcher=briefly)
        blank = Minimum._make((Solution.blank(searcher.model.room, self.sample.dimension), np.inf))
        warm = jax.tree.map(
            lambda *a: np.stack(a), *(c.found.best if c else blank for c in neighbours)
        )
        rivals = [own] if own else []
        if any(neighbours) or not own:
            rivals.append(jax.device_get(_search(solver, self.sample, key, warm)))
        if fewer and not searcher.model.equal_weights:
            # A fit with fewer clusters is one with k, of which some are empty.
            status = np.maximum(fewer.outcome.status, np.int32(Status.EMPTY_CLUSTER))
            rivals.insert(0, fewer._replace(outcome=fewer.outcome._replace(status=status)))
        self._cells[i, j] = min(rivals, key=lambda cell: cell.found.best.objective)

    def _report(self) -> None:
        """Empty clusters are to be expected, and the results show them."""
        statuses = self.statuses
        if failed(statuses).all():
            report(statuses[0, 0], "fit")
        for code in sorted(set(statuses.flat) - {Status.SUCCESS, Status.EMPTY_CLUSTER}):
            warn(f"in {(statuses == code).sum()} of {statuses.size} cells, {Status(code).message}")

    def _each(self, function: Callable[[TClustSolver, _Cell], Any]) -> np.ndarray:
        values = [function(solver, self._cells[place]) for place, solver in self._solvers.items()]
        return np.reshape(values, self.shape)

    def _numbers(self, function: Callable[[TClustSolver, _Cell], Any]) -> np.ndarray:
        return np.where(failed(self.statuses), np.nan, self._each(function))

    @property
    def statuses(self) -> np.ndarray:
        return self._each(lambda _, cell: cell.outcome.status)

    @property
    def kept(self) -> np.ndarray:
        """The number of rows, or their weight."""
        x, weights = self.sample.x, self.sample.weights
        total = len(x) if weights is None else weights.sum(dtype=float)
        return self._each(lambda solver, _: total * (1 - solver.alpha) - solver.n_trimmed)

    @property
    def log_likelihood(self) -> np.ndarray:
        def mean(_: TClustSolver, cell: _Cell) -> float:
            constant = np.log(cell.found.units.unit / np.sqrt(2 * np.pi)).sum()
            return constant - cell.found.best.objective / 2

        return self.kept * self._numbers(mean)

    @property
    def log_certainty(self) -> np.ndarray:
        """The sum of the log of each kept row's largest posterior."""
        with eager_float64():
            return self._numbers(
                lambda *own: _log_certainty(self.sample.x, self.sample.weights, *own)
            )

    @property
    def restricted(self) -> np.ndarray:
        return self._each(lambda _, cell: cell.outcome.restricted)

    @property
    def unrestricted_factor(self) -> np.ndarray:
        return self._numbers(lambda _, cell: cell.outcome.unrestricted_factor)

    @property
    def clusters(self) -> np.ndarray:
        """How many are not empty."""
        return self._each(lambda solver, cell: np.count_nonzero(_shares(solver, cell)))

    @property
    def least_weight(self) -> np.ndarray:
        return self._numbers(lambda solver, cell: _shares(solver, cell).min())

    def fit(self, i: int, j: int) -> GaussianFit:
        k, (x, weights) = self.methods[i][j].k, (self.sample.x, self.sample.weights)
        fit = _labelled(x, weights, self._solvers[i, j], self._cells[i, j])
        by_cluster = {
            name: getattr(fit, name)[:k] for name in ("centers", "weights", "covariances", "radius")
        }
        return replace(fit, posteriors=fit.posteriors[:, :k], **by_cluster)._named(self.columns)


def _shares(solver: TClustSolver, cell: _Cell) -> np.ndarray:
    return cell.found.best.theta.normals.moments.table[: solver.searcher.model.k, -1, -1]
