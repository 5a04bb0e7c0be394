"""The largest influence that one point can have."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.optimize import Bounds, differential_evolution

from jaxgkm._numerics.precision import as_numpy, precise
from jaxgkm._numerics.quasi_random import with_error
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.cloud import spread_of
from jaxgkm.methods import Method, fit
from jaxgkm.methods.fitting import require_eager
from jaxgkm.robustness.asymptotics import Statistic, centers_of, require_model
from jaxgkm.robustness.influence import influence_curve

# In spreads of the model, the distances from a centre at which growth is looked for.
_FAR, _NEAR = (1e7, 1e13), (1e-4, 1e-8)
_RADII = np.concatenate(
    [np.geomspace(1e-8, 0.05, 8), np.arange(1, 60) / 10, np.geomspace(6, 1e7, 24)]
)
_GROWTH, _BEST = 1.001, 128


@precise
def gross_error_sensitivity(
    method: Method, F: Distribution, statistic: Statistic = centers_of
) -> np.float64:
    """The supremum over x of the length of IF(x), for the stacked centres or any other `statistic`.

    It is infinite if the influence is unbounded, whether far away or towards a centre. For a rule
    that learns from groups, x may be in any group. Otherwise it is found by a search over x.

    >>> from jaxgkm import GeneralizedKMeans, Normal, penalties
    >>> gross_error_sensitivity(GeneralizedKMeans(1, penalties.Absolute()), Normal()).round(4)
    np.float64(1.2533)
    """
    require_model(method, F)
    require_eager("gross_error_sensitivity", method, F)
    centers, scale = as_numpy((fit(method, F).centers, spread_of(F)))

    def for_group(group: int | None) -> np.float64:
        curve = influence_curve(lambda G: statistic(fit(method, G)), F, 1, group)

        def length(x: Any) -> np.ndarray:
            rows = x.reshape(-1, F.dimension)
            values = curve(rows[:, 0] if F.dimension == 1 else rows).reshape(len(rows), -1)
            return np.linalg.norm(values, axis=1).reshape(x.shape[:-1])

        return _supremum(length, centers, scale)

    groups: Any = range(F.n_groups) if method.supervised else [None]
    return with_error(lambda: max(map(for_group, groups)), return_error=False)


def _supremum(length: Callable, centers: np.ndarray, scale: np.ndarray) -> np.float64:
    rng, p = np.random.default_rng(0), centers.shape[1]
    directions = np.vstack([np.eye(p), rng.normal(size=(48 * (p > 1), p))])
    directions = np.vstack([directions, -directions])
    steps = scale * directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def around(radii: Any) -> np.ndarray:
        return centers[:, None] + np.reshape(radii, (-1, 1, 1, 1)) * steps

    x = around(_RADII)
    values = length(x)
    for radii in _FAR, _NEAR:
        before, after = length(around(radii)).max(axis=2)
        if not (after <= _GROWTH * before + 1e-9 * np.median(values)).all():
            return np.float64(np.inf)

    # The supremum is often at a jump or at infinity, so gradients would not find it.
    def negative(u: Any, /) -> Any:
        return -length(centers[0] + scale * np.sinh(u.T))

    best = values.argmax(axis=0).ravel(), np.arange(values[0].size)
    order = np.argsort(-values.max(axis=0).ravel())[: _BEST // 2]
    tops = np.arcsinh((x.reshape(len(x), -1, p)[best][order] - centers[0]) / scale)
    first = np.resize(tops, (_BEST, p))
    first[len(tops) :] += rng.normal(size=(_BEST - len(tops), p)) / 10
    reach = np.abs(first).max() + 20
    found = differential_evolution(
        negative,
        Bounds(np.full(p, -reach), np.full(p, reach)),
        strategy="randtobest1bin",
        maxiter=300 * p,
        tol=1e-10,
        recombination=1,
        polish=False,
        init=first,
        updating="deferred",
        vectorized=True,
        seed=0,
    )
    return np.float64(-found.fun)
