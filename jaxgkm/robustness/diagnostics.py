"""Each row's influence beside its robust distance, in the manner of Pison and Van Aelst (2004)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray
lazy from scipy.special import chdtri

from jaxgkm._numerics.precision import as_numpy, eager_float64
from jaxgkm._numerics.printing import Report, Table
from jaxgkm._numerics.status import Status, failed, warn
from jaxgkm.distributions import Sample
from jaxgkm.methods import MCD, Fit, Method
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.fitting import as_rows, fit_each, fitted
from jaxgkm.robustness.inference import cluster_sizes, fewest_rows, limit_on_rows

_TAIL, _SHOWN = 0.025, 10


@dataclass(frozen=True, repr=False)
class RowInfluence(Report):
    """What `row_influence` returns.

    Attributes:
        fit: The fit that is judged.
        shifts: What each row does to the centres, to first order: its influence function over n.
        influence: The length of that influence function, against its covariance among the rows
            that are not outlying. It is infinite for a row that holds a tiny cluster of its own.
        distance: From the row to its cluster or group, by a reweighted `MCD` of that.
        influence_cutoff: The 0.975 quantile of χ with kp degrees of freedom.
        distance_cutoff: The same with p.
    """

    fit: Fit
    shifts: Float[np.ndarray, "n k p"]
    influence: Float[np.ndarray, " n"]
    distance: Float[np.ndarray, " n"]
    influence_cutoff: float
    distance_cutoff: float

    @property
    def outlying(self) -> Bool[np.ndarray, " n"]:
        return self.distance > self.distance_cutoff

    @property
    def influential(self) -> Bool[np.ndarray, " n"]:
        return self.influence > self.influence_cutoff

    @property
    def harmless(self) -> Bool[np.ndarray, " n"]:
        """Outlying, but not influential."""
        return self.outlying & ~self.influential

    def _blocks(self) -> Iterator[str | Table]:
        harmful = self.outlying & self.influential
        worst = np.lexsort((-self.distance, -self.influence))[:_SHOWN]
        rows = [[f"{i}", f"{self.influence[i]:.3g}", f"{self.distance[i]:.3g}"] for i in worst]
        yield (
            f"Of {len(harmful):,} rows, {self.harmless.sum():,} are harmless outliers,"
            f" {harmful.sum():,} are influential outliers, and"
            f" {(self.influential & ~harmful).sum():,} others are influential."
        )
        yield [["row", "influence", "distance"], *rows]


def row_influence(method: Method, data: Any, key: PRNGKeyArray | None = None) -> RowInfluence:
    """Tell harmless outliers from influential rows. The influence has the boundary terms."""
    with eager_float64():
        sample = as_rows(data, looping="row_influence")
        fit = as_numpy(fitted(method, sample, key))
        limit = as_numpy(limit_on_rows(method, sample, fit, key))
        (k, p), x = fit.centers.shape, np.reshape(sample.x, (len(sample.x), -1))
        own = np.asarray(sample.groups if method.supervised else fit.predict(x))
        kept = own if method.supervised else fit.labels
        tiny = np.asarray(cluster_sizes(kept, sample.weights, fit.centers)) < fewest_rows(p)
        if tiny.all():
            raise ValueError(f"too few rows for the diagnostic: a cluster needs {fewest_rows(p)}")
        weights = np.ones(len(x)) if sample.weights is None else np.asarray(sample.weights, float)
        distance = _distances(Sample(x, weights), own, np.flatnonzero(~tiny), key)

    functions = np.asarray(limit.scatter.rows) @ np.reshape(limit.slopes.centers, (k * p, -1)).T
    cutoff, proper = _cutoff(p), functions[:, ~tiny.repeat(p)]
    regular = (weights > 0) & ~(distance > cutoff)
    scatter = np.atleast_2d(np.cov(proper[regular].T, aweights=weights[regular], bias=True))
    units = np.sqrt(np.diag(scatter)) + np.finfo(float).tiny ** 0.25
    inverse = np.linalg.pinv(scatter / np.outer(units, units), hermitian=True)
    influence = np.sqrt(np.abs((proper / units @ inverse * (proper / units)).sum(axis=1)))
    influence[tiny[own] & (np.asarray(kept) >= 0)] = np.inf
    shifts = functions.reshape(-1, k, p) / weights.sum()
    return RowInfluence(fit, shifts, influence, distance, _cutoff(len(units)), cutoff)


def _cutoff(df: int) -> float:
    return float(chdtri(df, _TAIL) ** 0.5)


def _distances(sample: Any, own: np.ndarray, clusters: np.ndarray, key: Any) -> np.ndarray:
    """A row of a cluster that is not among these is measured from the nearest that is."""
    members = own[None] == clusters[:, None]
    x: Any = np.broadcast_to(sample.x, (len(clusters), *sample.x.shape))
    fits: Any = fit_each(MCD(), Batch(x, members * sample.weights[None]), key)
    for cluster, status in zip(clusters, fits.status, strict=True):
        if failed(status):
            warn(f"cluster {cluster} has no robust distances: {Status(status).message}")
    others = np.fmin.reduce(fits.mahalanobis)
    return np.where(members.any(axis=0), np.where(members, fits.mahalanobis, 0).sum(axis=0), others)
