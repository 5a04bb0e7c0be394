"""A density for a sample, under which influence functions have their boundary terms."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
lazy from scipy.spatial.distance import cdist
lazy from scipy.special import softmax

from jaxgkm._numerics import checks
from jaxgkm._numerics.frames import Names
from jaxgkm._numerics.precision import as_numpy, eager_float64
from jaxgkm.distributions import Distribution, Mixture, Sample
from jaxgkm.distributions.elliptical import Elliptical
from jaxgkm.distributions.labels import NO_GROUP
from jaxgkm.distributions.line import NormalLine
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.radial import NormalRadial
from jaxgkm.methods import GeneralizedKMeans
from jaxgkm.methods.fitting import as_rows

# Cross-validation uses at most so many rows, and leaves out this share of the least likely.
_ROWS, _IGNORED = 1500, 0.05
_CHUNK = 2**14


class Kernels(Distribution):
    """Many normals, which are one group."""

    weights: Float[Array, " m"]
    means: Float[Array, "m p"]
    covariances: Float[Array, "m p p"]
    columns: Names | None = eqx.field(static=True, default=None)

    @property
    def n_groups(self) -> int:
        return 1

    @property
    def dimension(self) -> int:
        return self.means.shape[1]

    @property
    def is_discrete(self) -> bool:
        return False

    @property
    def _is_spherical(self) -> bool:
        return False

    def _measure(self, group: int | None = None) -> Measure:
        if group not in (None, 0):
            return Measure()
        p, roots = self.dimension, jnp.linalg.cholesky(self.covariances)
        laws: Any = Elliptical(NormalRadial(p), self.means, roots)
        return Measure(
            ((self.weights, NormalLine(self.means[:, 0], roots[:, 0, 0]) if p == 1 else laws),)
        )


def smooth(data: Any, bandwidth: Any = None, *, components: int = 32) -> Distribution:
    """A kernel estimate of the density behind some rows, for `influence` and the like.

    Each row first moves uphill, by half of its mean shift, so that smoothing does not widen the
    clusters, which is called data sharpening. A `Sample` with groups gives a `Mixture`.

    Args:
        bandwidth: The kernel's standard deviation: one number, or one for each column. By default
            it is chosen for each group, by likelihood cross-validation.
        components: Nearby rows are merged, with their means and covariances kept, until each group
            has at most so many normals. An integral costs in proportion.
    """
    components = checks.as_count("components", components, 1)
    with eager_float64():
        sample = as_numpy(as_rows(data, looping="smooth"))
        x = sample.x.reshape(len(sample.x), -1).astype(float)
        weights = np.ones(len(x)) if sample.weights is None else sample.weights.astype(float)
        if bandwidth is not None:
            bandwidth = checks.finite("bandwidth", checks.as_real("bandwidth", bandwidth))
            checks.require("bandwidth", bandwidth, lambda h: h > 0, "positive")
            if bandwidth.shape not in ((), x.shape[1:]):
                raise ValueError(
                    f"bandwidth must be one number or {x.shape[1]}, not {bandwidth.shape}"
                )
        if sample.groups is None:
            return _kernels(x, weights, bandwidth, components, sample.columns)
        if weights[sample.groups == NO_GROUP].any():
            raise ValueError("smooth needs a group for every row, or for none, but some have −1")
        parts = [weights * (sample.groups == group) for group in range(sample.n_groups)]
        laws = [_kernels(x, part, bandwidth, components, sample.columns) for part in parts]
        return Mixture(laws, np.sum(parts, axis=1) / weights.sum())


def _kernels(
    x: np.ndarray, weights: np.ndarray, bandwidth: Any, components: int, columns: Names | None
) -> Kernels:
    # Copies of a row become its weight, and the order of the rows does not matter.
    x, places = np.unique(x[weights > 0], axis=0, return_inverse=True)
    weights, p = np.bincount(places.ravel(), weights[weights > 0]), x.shape[1]
    if len(x) < (1 if bandwidth is not None else 5):
        raise ValueError(f"too few rows to smooth: a group has only {len(x)} distinct ones")
    h = _bandwidth(x, weights) if bandwidth is None else np.broadcast_to(bandwidth, (p,))
    middle = np.median(x, axis=0)
    z, labels = (x - middle) / h, np.arange(len(x))
    if len(x) > components:
        method = GeneralizedKMeans(components, n_starts=2, max_iter=50)
        cells = as_numpy(method._fit_sample(Sample(z, weights), None).labels)
        labels = np.unique(cells, return_inverse=True)[1]
    masses, means, covariances = _merged(z, weights, labels)
    for part in np.split(z, range(_CHUNK, len(z), _CHUNK)):
        part += _score(part, masses, means, covariances) / 2
    masses, means, covariances = _merged(z, weights, labels)
    return Kernels(masses / masses.sum(), middle + h * means, covariances * np.outer(h, h), columns)


def _merged(z: np.ndarray, weights: np.ndarray, labels: np.ndarray) -> tuple[Any, Any, Any]:
    """The moments of each cell's kernels, which are N(z, I)."""
    cells, p = [labels == j for j in range(labels.max() + 1)], z.shape[1]
    means = np.array([np.average(z[cell], 0, weights[cell]) for cell in cells])
    gaps = (z - means[labels]) * np.sqrt(weights)[:, None]
    masses = np.bincount(labels, weights)
    scatters = np.array([gaps[cell].T @ gaps[cell] for cell in cells]) / masses[:, None, None]
    return masses, means, scatters + np.eye(p)


def _score(z: np.ndarray, masses: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> Any:
    """The gradient of the log of the density."""
    gaps = means[:, None] - z[None]
    pulls = gaps @ np.linalg.inv(covariances)
    offsets = np.linalg.slogdet(covariances)[1] - 2 * np.log(masses)
    posteriors = softmax(-((gaps * pulls).sum(axis=2) + offsets[:, None]) / 2, axis=0)
    return (posteriors[..., None] * pulls).sum(axis=0)


def _bandwidth(x: np.ndarray, weights: np.ndarray) -> Float[np.ndarray, " p"]:
    """For distinct rows. Each is predicted from the others, so ties do not take it to 0."""
    gaps, (n, p) = abs(x - np.median(x, axis=0)), x.shape
    if not gaps.any(axis=0).all():
        raise ValueError(
            f"column {gaps.any(axis=0).argmin()} is constant; drop it, or give a bandwidth"
        )
    units = np.array([np.median(column[column > 0]) for column in gaps.T])
    rows = np.random.default_rng(0).permutation(n)[:_ROWS]
    squares, shares = cdist(x[rows] / units, x[rows] / units, "sqeuclidean"), weights[rows]
    np.fill_diagonal(squares, np.inf)
    least = squares.min(axis=1)
    squares -= least[:, None]

    def likelihood(h: float) -> float:
        # Over the nearest row's kernel, float32 is enough, and far quicker.
        kernels = np.exp(np.maximum(squares * (-0.5 / h**2), -80), dtype=np.float32)
        logs = np.log(kernels @ shares) - least / (2 * h**2) - p * np.log(h)
        kept = logs >= np.quantile(logs, _IGNORED)
        return np.average(logs[kept], weights=shares[kept])

    nearest = np.sqrt(np.median(least))
    best = max(np.geomspace(nearest, max(2.0, nearest), 20), key=likelihood)
    return units * best * (len(rows) / n) ** (1 / (p + 4))
