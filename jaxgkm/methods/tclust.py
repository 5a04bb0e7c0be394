"""TCLUST: trimmed clustering by normal densities, with a bound on how their scatters differ."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import each_sample
from jaxgkm._numerics.derivatives import up_to_order
from jaxgkm._numerics.fusion import in_one_kernel
from jaxgkm._numerics.matrices import diagonal, flatness, is_flat, least_variance, rounding_variance
from jaxgkm._numerics.precision import concrete, prepared
from jaxgkm._numerics.sorting import ascending, lexical_order
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.methods.base import Fit, Solver
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.distances import root
from jaxgkm.methods.gaussian.equations import Frame, NormalEquations
from jaxgkm.methods.gaussian.fit import GaussianFit, Rows, in_data_units
from jaxgkm.methods.gaussian.likelihood import Model
from jaxgkm.methods.gaussian.optimum import NormalMethod
from jaxgkm.methods.gaussian.restriction import Determinants, Eigenvalues
from jaxgkm.methods.gaussian.solver import Found, Searcher, Start
from jaxgkm.methods.labelling import trim
from jaxgkm.methods.mass import Mass
from jaxgkm.methods.options import as_alpha, as_limits, trimmed_share, trimming
from jaxgkm.rules import Quadratic


class TClust(NormalMethod):
    """The weights, centres and covariances that maximise Σ log w_j φ(x; t_j, S_j) over the rows
    that are kept (García-Escudero, Gordaliza, Matrán and Mayo-Iscar, 2008).

    Args:
        k: The number of clusters.
        alpha: The share of the mass to trim; 0.05 unless `n_trimmed` is given.
        restr_factor: c, the most that the largest eigenvalue or determinant may be of the least.
        restriction: "eigen" bounds the eigenvalues of all the clusters together; "determinant"
            bounds their determinants.
        shape_factor: With "determinant", the bound on each cluster's own eigenvalues, if any.
        likelihood: "classification" counts each row's best cluster, and "mixture" the sum of all.
        equal_weights: Hold every w_j at 1/k.
        n_trimmed: The number of rows to trim instead, or with weights their weight.
        n_starts: The search's random starts, which also set the rest of its effort.
        max_iter: The most steps of a run; by default 1,000.
        tol: The step, in standard deviations, at which the last run stops; by default 4e-10.

    >>> from jaxgkm import fit
    >>> fit(TClust(2, n_trimmed=1), [0, 1, 2, 10, 12, 14, 99]).labels
    array([ 0,  0,  0,  1,  1,  1, -1], dtype=int32)
    """

    k: int = eqx.field(static=True)
    alpha: Float[ArrayLike, ""]
    restr_factor: Float[ArrayLike, ""]
    restriction: str = eqx.field(static=True)
    shape_factor: Float[ArrayLike, ""] | None
    likelihood: str = eqx.field(static=True)
    equal_weights: bool = eqx.field(static=True)
    n_trimmed: int | None = eqx.field(static=True)
    n_starts: int | None = eqx.field(static=True)
    max_iter: int | None = eqx.field(static=True)
    tol: Float[ArrayLike, ""] | None
    trims: bool = eqx.field(static=True, init=False, repr=False)

    def __init__(
        self,
        k: int,
        alpha: Float[ArrayLike, ""] | None = None,
        restr_factor: Float[ArrayLike, ""] = 12,
        restriction: Literal["eigen", "determinant"] = "eigen",
        shape_factor: Float[ArrayLike, ""] | None = None,
        likelihood: Literal["classification", "mixture"] = "classification",
        equal_weights: bool = False,
        n_trimmed: int | None = None,
        n_starts: int | None = None,
        max_iter: int | None = None,
        tol: Float[ArrayLike, ""] | None = None,
    ) -> None:
        if alpha is not None and n_trimmed is not None:
            raise ValueError(f"give alpha ({alpha}) or n_trimmed ({n_trimmed}), not both")
        self.k = checks.as_count("k", k, 1)
        self.alpha = as_alpha(0.05 * (n_trimmed is None) if alpha is None else alpha)
        self.n_trimmed = None if n_trimmed is None else checks.as_count("n_trimmed", n_trimmed, 0)
        self.restr_factor = _as_factor("restr_factor", restr_factor)
        self.restriction = checks.one_of("restriction", restriction, "eigen", "determinant")
        if shape_factor is not None and restriction == "eigen":
            raise ValueError(f'shape_factor ({shape_factor}) needs restriction="determinant"')
        self.shape_factor = (
            None if shape_factor is None else _as_factor("shape_factor", shape_factor)
        )
        self.likelihood = checks.one_of("likelihood", likelihood, "classification", "mixture")
        self.equal_weights = bool(checks.one_of("equal_weights", equal_weights, False, True))
        self.n_starts, self.max_iter, self.tol = as_limits(n_starts, max_iter, tol)
        self.trims = bool(self.n_trimmed) or bool(concrete(self.alpha) != 0)

    def _model(self, p: int) -> Model:
        # On the line the two restrictions are the same.
        restriction = (
            Eigenvalues(self.restr_factor)
            if self.restriction == "eigen" or p == 1
            else Determinants(self.restr_factor, self.shape_factor)
        )
        mixture = self.likelihood == "mixture"
        return Model(np.int32(self.k), restriction, self.k, mixture, self.equal_weights)

    def _for(self, F: Distribution) -> NormalMethod:
        if self.n_trimmed and not isinstance(F, Sample):
            raise ValueError("n_trimmed counts the rows of a sample; give alpha")
        return super()._for(F)

    def _counting(self, n: int, p: int) -> "TClust":
        count = int(trimming(self.alpha, self.n_trimmed, n, None)[1])
        return replace(self, alpha=None, n_trimmed=count)  # type: ignore[arg-type]

    def _trimmed_share(self, F: Distribution) -> Any:
        if not isinstance(F, Sample):
            return self.alpha
        return trimmed_share(self.alpha, self.n_trimmed, len(F.x), F.weights)

    def _equations(self, F: Distribution, frame: Frame, scramble: Any) -> NormalEquations:
        return NormalEquations(self._model(F.dimension), self.trims, F, frame, scramble)

    def _solver(
        self, n: int, p: int, weights: Any = None, n_groups: int = 1, room: int | None = None
    ) -> "TClustSolver":
        """Solvers with the same `room` for clusters share one program."""
        alpha, count = trimming(self.alpha, self.n_trimmed, n, weights)
        known = concrete(count) if weights is None else None
        kept = n if known is None else max(n - int(known), 0)
        if kept <= self.k:
            raise ValueError(
                f"too few rows: {kept} of {n} are kept, so they are concentrated on k = {self.k}"
                " points or fewer, and the likelihood is unbounded; lower k, or trim fewer"
            )
        if self._model(p).restriction.is_affine and kept <= self.k * p:
            raise ValueError(
                f"too few rows for the dimension: {kept} are kept, but k = {self.k} clusters with"
                f" p = {p} need more than {self.k * p}, or else a shape_factor"
            )
        return prepared(TClustSolver(self._searcher(n, p, room), alpha, count))


def _as_factor(name: str, value: Any) -> Any:
    expected = "at least 1, as a restriction factor is a ratio of the largest to the least"
    return checks.require(name, checks.as_number(name, value), lambda c: c >= 1, expected)


class Outcome(NamedTuple):
    """What a search found, short of labelling the rows. It is in the data's units."""

    rule: Quadratic
    status: Any
    restricted: Bool[Array, ""]
    unrestricted_factor: Any


class TClustSolver(Solver):
    """It trims the weight `n_trimmed` plus the share `alpha`."""

    searcher: Searcher
    alpha: Float[ArrayLike, ""]
    n_trimmed: Float[ArrayLike, ""]

    def chunk_size(self, n: int, p: int) -> int:
        return self.searcher.chunk_size(n, p)

    def fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Any = None) -> Fit:
        message = "a TClust fit to data has no derivatives; use jax.lax.stop_gradient"
        solver, x, weights = up_to_order(0, (self, batch.rows, batch.weights), message)
        draws = solver.searcher.draws(key, *x.shape[1:]) if init is None else None

        def one(shared: tuple, sample: tuple) -> Fit:
            (solver, draws), (x, weights, init) = shared, sample
            found, outcome = solver.search(x, weights, Start(draws, init=init), batch.x.dtype)
            return in_one_kernel(
                lambda: solver.labelled(x, weights, found, outcome, ordered=not draws)
            )

        return each_sample(one, (solver, draws), (x, weights, lax.stop_gradient(init)))

    def trimmed(self, mass: Mass) -> Float[Array, ""]:
        return jnp.asarray(self.n_trimmed / mass.scale + self.alpha * mass.total)

    def search(
        self, x: Array, weights: Any, start: Start, dtype: np.dtype
    ) -> tuple[Found, Outcome]:
        mass = Mass.of(weights, len(x))
        found = self.searcher.solve(x, mass, self.trimmed(mass), start)
        return found, in_one_kernel(lambda: self._outcome(x, mass, found, dtype))

    def _outcome(self, x: Array, mass: Mass, found: Found, dtype: np.dtype) -> Outcome:
        model, trimmed = self.searcher.model, self.trimmed(mass)
        solution, restriction = found.best.theta, model.restriction
        normals, moments = solution.normals, solution.normals.moments
        centers, covariances, in_range = in_data_units(
            found.units, moments.means, normals.covariances, dtype
        )
        shares = jnp.where(model.used, moments.shares, 0)
        empty, free, variances = shares == 0, normals.free, normals.factors.variances
        means, spreads = moments.means, diagonal(moments.scatters)
        points = (spreads <= 4 * rounding_variance(means, x.dtype) + least_variance(x.dtype)).all(
            axis=1
        )
        flat = is_flat(moments.scatters, rounding_variance(means, dtype))
        if restriction.is_affine:
            flat |= free.min(axis=1) <= flatness(x.dtype) * free.max(axis=1)
        flat &= restriction.shape_bound > 1 / flatness(x.dtype)
        # No row of a cluster is more than √n standard deviations from its mean.
        middle = found.units.middle[None]
        reaches = jnp.where(
            empty[:, None], 0, abs(means - middle) + jnp.sqrt(len(x) * abs(spreads))
        )
        extremes = jnp.concatenate([middle + reaches, solution.worst[None]])
        finite = jnp.isfinite(x).all() & (trimmed < mass.total) & jnp.isfinite(variances).all()
        status = first_status(
            (~finite | ~(found.best.objective < np.inf), Status.NOT_FINITE),
            (found.units.too_far(extremes).any(), Status.OUT_OF_RANGE),
            ((points | empty).all(), Status.CONCENTRATED),
            ((flat | empty).all(), Status.HYPERPLANE),
            (~in_range, Status.OUT_OF_RANGE),
            (~solution.converged, Status.NOT_CONVERGED),
            ((empty & model.used).any(), Status.EMPTY_CLUSTER),
            ((flat & ~empty).any(), Status.FLAT_CLUSTER),
        )
        moved = jnp.abs(variances - free) > np.finfo(x.dtype).eps ** 0.5 * variances
        rule = Quadratic._unchecked(centers, covariances, normals.weights)
        restricted = (moved & ~empty[:, None]).any()
        return Outcome(rule, status, restricted, restriction.ratio(free, shares))

    def kept(self, rows: Rows, mass: Mass) -> tuple[Array, Array, Array]:
        """As `trim` does, by the rows' costs."""
        # Keys need costs that are not negative.
        floor = rows.offsets.min() - 2 * np.log(self.searcher.model.room).item()
        kept, gone, edge = trim(
            jnp.maximum(rows.costs - floor, 0), mass.weights, self.trimmed(mass)
        )
        return kept, gone, edge + floor

    def labelled(
        self, x: Array, weights: Any, found: Found, outcome: Outcome, ordered: bool = False
    ) -> GaussianFit:
        mass, model, rule = Mass.of(weights, len(x)), self.searcher.model, outcome.rule
        if not ordered:
            places = ascending(lexical_order(rule.centers))
            order = ascending(places + model.room * ~model.used)
            rule = Quadratic._unchecked(
                rule.centers[order], rule.covariances[order], rule.weights[order]
            )
        rows = Rows.of(rule, x, model.mixture)
        kept, gone, edge = self.kept(rows, mass)
        objective = -jnp.where(kept > 0, kept * rows.costs, 0).sum() / kept.sum() / 2
        numbers = {
            "centers": rule.centers,
            "objective": objective,
            "radius": root(jnp.maximum(edge - rows.offsets, 0)),
            "weights": rule.weights,
            "covariances": rule.covariances,
            "posteriors": rows.posteriors,
            "mahalanobis": rows.mahalanobis,
            "threshold": -edge / 2,
            "unrestricted_factor": outcome.unrestricted_factor,
        }
        bad = failed(outcome.status)
        return GaussianFit(
            labels=jnp.where(gone | bad, -1, rows.labels),
            status=outcome.status,
            proven=jnp.array(False),
            n_best=found.n_best,
            n_iter=found.best.theta.steps,
            restricted=outcome.restricted & ~bad,
            mixture=model.mixture,
            **nan_where(bad, numbers),
        )
