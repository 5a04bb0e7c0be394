"""The minimum covariance determinant estimator of location and scatter."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics import checks
from jaxgkm._numerics.batching import chunk_size, each_sample
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.keys import as_values
from jaxgkm._numerics.matrices import (
    inner,
    is_flat,
    rounding_variance,
    whitened_squares,
    whitening_of,
)
from jaxgkm._numerics.precision import concrete, machine_epsilon, prepared
from jaxgkm._numerics.status import Status, failed, first_status, nan_where
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.methods.base import Solver
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.distances import root
from jaxgkm.methods.gaussian.equations import Frame
from jaxgkm.methods.gaussian.fit import GaussianFit, in_data_units
from jaxgkm.methods.gaussian.likelihood import Model
from jaxgkm.methods.gaussian.optimum import NormalMethod
from jaxgkm.methods.gaussian.restriction import Restriction
from jaxgkm.methods.gaussian.reweighted import (
    RawEquations,
    ReweightedEquations,
    consistency_factor,
    reweighting,
)
from jaxgkm.methods.gaussian.sheets import Units
from jaxgkm.methods.gaussian.solver import Searcher, Start
from jaxgkm.methods.labelling import trim
from jaxgkm.methods.mass import Mass
from jaxgkm.methods.options import as_limits, floor_of_share
from jaxgkm.methods.windows import tightest


class MCD(NormalMethod):
    """The mean and scatter of the h rows whose scatter has the least determinant (Rousseeuw, 1984).

    The scatter has the divisor h, and a factor that makes it consistent at the normal.

    Args:
        h: The number of rows in the subset, or with weights their weight. It overrides `keep`.
        keep: From 0.5 to 1, about the share of the rows to keep: with m = ⌊(n + p + 1)/2⌋,
            h = ⌊2m − n + 2(n − m) keep⌋.
        reweight: Estimate again from all the rows within the 0.975 quantile of χ²_p.
        n_starts: The search's random starts, which also set the rest of its effort.
        max_iter: The most steps of a run; by default 1,000.

    >>> from jaxgkm import fit
    >>> fit(MCD(h=4, reweight=False), [1, 2, 3, 4, 9, 50]).centers
    array([[2.5]])
    """

    k: int = eqx.field(static=True, repr=False)
    h: int | None = eqx.field(static=True)
    keep: Float[ArrayLike, ""]
    reweight: bool = eqx.field(static=True)
    n_starts: int | None = eqx.field(static=True)
    max_iter: int | None = eqx.field(static=True)
    tol: None = eqx.field(static=True, init=False, repr=False)
    trims: bool = eqx.field(static=True, init=False, repr=False)

    def __init__(
        self,
        h: int | None = None,
        keep: Float[ArrayLike, ""] = 0.5,
        reweight: bool = True,
        n_starts: int | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.k = 1
        self.h = None if h is None else checks.as_count("h", h, 2)
        keep = checks.as_number("keep", keep)
        self.keep = checks.require("keep", keep, lambda q: (q >= 0.5) & (q <= 1), "in [0.5, 1]")
        self.reweight = bool(checks.one_of("reweight", reweight, False, True))
        self.n_starts, self.max_iter, self.tol = as_limits(n_starts, max_iter, None)
        self.trims = h is not None or bool(concrete(self.keep) != 1)

    def _model(self, p: int) -> Model:
        return Model(np.int32(1), Restriction(), room=1)

    def _for(self, F: Distribution) -> NormalMethod:
        if self.h and not F.is_discrete:
            raise ValueError("h counts the rows of a sample; give keep")
        return super()._for(F)

    def _counting(self, n: int, p: int) -> "MCD":
        h = self.h or int(self._solver(n, p)._kept(Mass.of(None, n), p))
        return MCD(h, self.keep, self.reweight, self.n_starts, self.max_iter)

    def _trimmed_share(self, F: Distribution) -> Any:
        if not isinstance(F, Sample):
            return 1 - self.keep
        mass, solver = Mass.of(F.weights, len(F.x)), self._solver(len(F.x), F.dimension, F.weights)
        return jnp.maximum(1 - solver._kept(mass, F.dimension) / mass.total, 0)

    def _equations(self, F: Distribution, frame: Frame, scramble: Any) -> RawEquations:
        kind = ReweightedEquations if self.reweight else RawEquations
        return kind(self._model(F.dimension), self.trims, F, frame, scramble)

    def _solver(self, n: int, p: int, weights: Any = None, n_groups: int = 1) -> "MCDSolver":
        if n <= p or (self.h or np.inf) <= p:
            raise ValueError(
                f"too few rows for the dimension: with p = {p}, n and h must be at least {p + 1},"
                f" but n is {n}" + (f" and h is {self.h}" if self.h else "")
            )
        known = np.array([n]) if weights is None else concrete(weights)
        total = np.inf if known is None else known.sum(axis=-1).max()
        if self.h and self.h > total:
            raise ValueError(f"too few rows: h is {self.h}, but there are only {total:g}")
        keep = self.keep
        if isinstance(known_keep := concrete(keep), np.ndarray):
            keep = float(str(known_keep))  # The decimal that was typed, even in float32.
        searcher = self._searcher(n, p)
        exact = p == 1 and 2 * (self.h or np.inf) >= total + 1
        return prepared(
            MCDSolver(searcher, self.h and float(self.h), keep, self.reweight, bool(exact))
        )


def moments(
    columns: Float[Array, "p n"], weights: Float[Array, " n"], near: Float[Array, " p"]
) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """The mean, and the scatter with the total weight as divisor."""
    weights = materialized(weights)
    total, near = weights.sum(), lax.stop_gradient(near)
    mean = materialized(near + (weights[None] * (columns - near[:, None])).sum(axis=1) / total)
    gaps = materialized(columns - mean[:, None])
    scatter = materialized(inner(materialized(weights[None] * gaps), gaps)) / total
    return mean, (scatter + scatter.T) / 2


class _Subset(NamedTuple):
    """Whose nearest rows are the subset."""

    center: Float[Array, " p"]
    whitening: Float[Array, "p p"]
    edge: Float[Array, ""]  # a guess at the squared distance of the last of them
    converged: Bool[Array, ""]
    n_best: Int[Array, ""]
    n_iter: Int[Array, ""]


class MCDSolver(Solver):
    searcher: Searcher
    h: Float[ArrayLike, ""] | None
    keep: Float[ArrayLike, ""]
    reweight: bool = eqx.field(static=True)
    exact: bool = eqx.field(static=True)

    def chunk_size(self, n: int, p: int) -> int:
        return chunk_size(n, 2**15) if self.exact else self.searcher.chunk_size(n, p)

    def _kept(self, mass: Mass, p: int) -> Float[Array, ""]:
        if self.h is not None:
            return jnp.asarray(self.h) / mass.scale
        n = mass.total / mass.lightest * (1 + 64 * machine_epsilon() * (mass.weights is not None))
        m = jnp.floor((jnp.floor(lax.stop_gradient(n)) + p + 1) / 2)
        n = jnp.floor(n)
        return (2 * m - n + floor_of_share(self.keep, 2 * (n - m))) * mass.lightest

    def fit_batch(
        self, batch: Batch, key: PRNGKeyArray, init: Any = None, members: Any = None
    ) -> GaussianFit:
        """`members` says which rows of each sample to fit, if not all."""
        x, (n, p), weights = batch.rows, batch.rows.shape[1:], batch.weights
        if members is not None:
            weights = members.astype(x.dtype) if weights is None else members * weights
        mass = jax.vmap(partial(Mass.of, n=n), axis_size=len(x))(weights)
        kept = jax.vmap(partial(self._kept, p=p))(mass)
        frozen = lax.stop_gradient((x, mass, kept, init))
        exact = self.exact and init is None
        if exact:
            units, start = _on_line(*frozen[:3], whole=batch.weights is None)
        else:
            draws = self.searcher.draws(key, n, p) if init is None else None
            units, start = each_sample(_searched, lax.stop_gradient((self.searcher, draws)), frozen)
        fits = jax.vmap(partial(self._finished, batch.x.dtype))(x, mass, kept, units, start)
        proven = (fits.status == 0) & exact
        return replace(fits, proven=proven, raw=fits.raw and replace(fits.raw, proven=proven))

    def _finished(
        self, dtype: np.dtype, x: Array, mass: Mass, h: Array, units: Units, start: _Subset
    ) -> GaussianFit:
        """By plain formulas once the subset is known, so that derivatives hold it fixed."""
        (n, p), columns = x.shape, materialized(units.applied(x).T)
        weights, finite = (
            jnp.ones(n) if mass.weights is None else mass.weights,
            jnp.isfinite(x).all(),
        )

        def estimate(shares: Array, gone: Array, factor: Any, status: Array) -> tuple:
            mean, scatter = moments(columns, shares * weights, start.center)
            whitening, log_det = whitening_of(factor * scatter[None])
            squares = materialized(whitened_squares(columns, mean, whitening[0], lower=True))
            centers, covariances, in_range = in_data_units(
                units, mean[None], factor * scatter[None], dtype
            )
            status = first_status(
                (failed(status), status),
                ((units.too_far(columns.T) & (shares * weights > 0)).any(), Status.OUT_OF_RANGE),
                (
                    is_flat(scatter[None], rounding_variance(mean[None], dtype))[0],
                    Status.HYPERPLANE,
                ),
                (~in_range, Status.OUT_OF_RANGE),
                (True, status),
            )
            log_det = log_det[0] - 2 * jnp.log(units.unit).sum()
            edge = jnp.where(gone | (weights == 0), 0, squares).max()
            numbers = {
                "centers": centers,
                "objective": log_det - p * jnp.log(factor),
                "radius": root(edge)[None],
                "weights": jnp.ones(1),
                "covariances": covariances,
                "posteriors": jnp.ones((n, 1)),
                "mahalanobis": jnp.where(units.too_far(columns.T), np.inf, root(squares)),
                "threshold": -(edge + log_det + p * np.log(2 * np.pi).item()) / 2,
            }
            fit = GaussianFit(
                labels=jnp.where(gone | failed(status), -1, 0).astype(np.int32),
                status=status,
                n_best=start.n_best,
                n_iter=start.n_iter,
                **nan_where(failed(status), numbers),
            )
            return fit, squares

        still, masses, trimmed = lax.stop_gradient((columns, mass.weights, mass.total - h))
        squares = materialized(whitened_squares(still, start.center, start.whitening, lower=True))
        kept, gone, _ = trim(squares, masses, jnp.maximum(trimmed, 0), start.edge)
        shares = kept if masses is None else kept / jnp.where(masses > 0, masses, 1)
        enough = ((weights > 0).sum() > p) & (h <= mass.total * (1 + 256 * machine_epsilon()))
        status = first_status(
            (~finite | jnp.isnan(self.keep) | ~(mass.scale < np.inf), Status.NOT_FINITE),
            (~enough, Status.TOO_FEW_ROWS),
            (~start.converged, Status.NOT_CONVERGED),
        )
        raw, squares = estimate(shares, gone, consistency_factor(p, h / mass.total), status)
        if not self.reweight:
            return raw
        farthest, factor = reweighting(p)
        gone = squares > farthest
        fit, _ = estimate(~gone * 1.0, gone, factor, raw.status)
        return replace(fit, objective=nan_where(failed(fit.status), raw.objective), raw=raw)


def _searched(shared: tuple, sample: tuple) -> tuple[Units, _Subset]:
    (searcher, draws), (x, mass, kept, init) = shared, sample
    start = Start(draws, init=init)
    found = searcher.solve(x, mass, jnp.maximum(mass.total - kept, 0), start)
    normals, edge, _, steps, converged = found.best.theta
    center, whitening = normals.moments.means[0], normals.factors.whitening[0]
    return found.units, _Subset(center, whitening, as_values(edge), converged, found.n_best, steps)


def _on_line(x: Array, mass: Mass, kept: Array, whole: bool) -> tuple[Units, _Subset]:
    units = jax.vmap(partial(Units.of, by_column=True))(x, mass.weights)
    scaled = Batch(jax.vmap(Units.applied)(units, x)[..., 0], mass.weights)
    center, edge = scaled.in_float64(lambda b, kept: tightest(b.x, b.weights, kept, whole), kept)
    ones = jnp.ones(len(x), np.int32)
    return units, _Subset(center[:, None], jnp.ones((len(x), 1, 1)), edge, ones > 0, ones, 0 * ones)
