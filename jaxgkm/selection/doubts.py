"""How nearly each row went to another cluster, or was kept rather than trimmed."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxgkm._numerics import checks, frames
from jaxgkm._numerics.status import failed, report
from jaxgkm.methods import DiscriminantFit, Fit, GaussianFit
from jaxgkm.selection.grid import as_sample


class Doubts(NamedTuple):
    """Each row's discriminant factor, which is at most 0; and whether it is doubtful."""

    factors: Float[np.ndarray, " n"]
    doubtful: Bool[np.ndarray, " n"]


def discriminant_factors(fit: Fit, data: Any, threshold: float = 0.1) -> Doubts:
    """The log of the odds of each row's second best place against the one that it has.

    With D_j the share of cluster j times its density, a row that is kept scores log(second largest
    D / largest D), and a trimmed one log(largest D / the least such value of a row that is kept).

    Args:
        fit: By `TClust`, `MCD` or `GeneralizedKMeans`. The last is read as spherical normal
            clusters with one variance.
        data: What it was fitted to.
        threshold: A row is doubtful if those odds are higher.

    >>> from jaxgkm import GeneralizedKMeans, fit
    >>> x = [0, 1, 2, 3, 5, 7, 8, 9]
    >>> discriminant_factors(fit(GeneralizedKMeans(2), x), x).doubtful.nonzero()
    (array([4]),)
    """
    if (
        not isinstance(fit, Fit)
        or isinstance(fit, DiscriminantFit)
        or fit.is_batch
        or fit.labels is None
    ):
        raise ValueError("fit must be one fit of a clustering method to data")
    threshold = checks.probabilities("threshold", checks.as_positive("threshold", threshold))
    sample = as_sample(frames.by_name("data", data, fit.columns))._in_terms_of("data", fit.columns)
    labels, (k, p) = np.asarray(fit.labels), fit.centers.shape
    if failed(fit.status):
        report(fit.status, "score a failed fit")
    if len(sample.x) != len(labels):
        raise ValueError(f"data has {len(sample.x)} rows, but the fit has {len(labels)}")
    weights = (labels >= 0) * (1.0 if sample.weights is None else sample.weights.astype(float))
    kept, x = weights > 0, sample.x.astype(float)
    shares = np.bincount(labels[kept], weights[kept], k)

    logs: Any
    with np.errstate(divide="ignore", over="ignore"):
        if not isinstance(fit, GaussianFit):
            distances = np.asarray(fit.distances(x))
            nearest = distances.min(axis=1)[kept]
            unit = nearest.max() or 1.0
            variance = np.average((nearest / unit) ** 2, weights=weights[kept]) / p or 1.0
            logs = np.log(shares) - (distances / unit) ** 2 / (2 * variance)
        elif fit.mixture:
            logs = fit.log_densities(x)
        else:
            logs = fit.log_densities(x) + np.log(shares / np.where(shares > 0, fit.weights, 1))
    logs = np.sort(np.pad(logs, [(0, 0), (1, 0)], constant_values=-np.inf))
    first = np.maximum(logs[:, -1], np.finfo(float).min / 2)
    factors = np.where(labels >= 0, logs[:, -2] - first, np.minimum(first - first[kept].min(), 0))
    return Doubts(factors, factors > np.log(threshold))
