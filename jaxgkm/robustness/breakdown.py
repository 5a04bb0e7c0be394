"""Breakdown: what contamination of finite size does to the global optimum.

The slides give three definitions. The estimate goes to infinity (Hampel, 1971), or to the edge of
its range (He and Simpson, 1992), or is confined to a finite set (Genton and Lucas, 2003).
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float
lazy from scipy.optimize import linear_sum_assignment

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import eager_float64
from jaxgkm._numerics.printing import progress_bar
from jaxgkm._numerics.status import Status
from jaxgkm.distributions import Distribution, contaminate
from jaxgkm.distributions.cloud import spread_of
from jaxgkm.error_rates import Match, error_rate
from jaxgkm.methods import Fit, Method, fit
from jaxgkm.methods.fitting import require_eager
from jaxgkm.robustness.asymptotics import require_model
from jaxgkm.robustness.outliers import Breakdown, addition, replacement

__all__ = [
    "Breakdown",
    "Curves",
    "addition",
    "curves",
    "least_distance",
    "least_eps",
    "replacement",
]

# A jump is a breakdown if it closes this share of the gap from the clean centres to x.
_LEAP = 0.2
_RESOLUTION = 1e-7
# With these, all that is kept is at x.
_COLLAPSED = Status.CONCENTRATED, Status.TOO_FEW_VALUES


def _refit(method: Method, G: Distribution) -> Fit:
    with warnings.catch_warnings():
        # Two optima tie at each jump, and on the way there.
        warnings.filterwarnings("ignore", Status.TIED.message, RuntimeWarning)
        return fit(method, G)


@dataclass(frozen=True)
class Curves:
    """What `curves` returns. Each array has the axes of `eps`, and then those of the points.

    Attributes:
        bias: The farthest that a centre is from its clean place, under the best pairing. It grows
            without end after a breakdown in Hampel's sense.
        test_error: Under the clean model, if that has two groups or more. It is confined to a few
            values, such as π₁ and π₂, after a breakdown in Genton and Lucas's sense.
        training_error: Under the contaminated one, if x has a group.
        status: Of each fit; `TIED` at a jump.
    """

    centers: Float[np.ndarray, "*grid k p"]
    bias: Float[np.ndarray, "*grid"]
    test_error: Float[np.ndarray, "*grid"] | None
    training_error: Float[np.ndarray, "*grid"] | None
    status: np.ndarray


def curves(
    method: Method,
    F: Distribution,
    x: Float[ArrayLike, "m *p"],
    eps: Float[ArrayLike, "*eps"],
    group: int | None = None,
    *,
    match: Match | None = None,
    progress: bool | None = None,
) -> Curves:
    """The bias and error rates of the fit to (1 − ε)F + εΔx, for each ε and each point x.

    Each is searched for afresh, so the curves jump where the global optimum does.
    """
    require_model(method, F)
    require_eager("curves", method, F, x, eps)
    x, point = F._locations("x", x), checks.point_shape(F.dimension)
    eps = checks.probabilities("eps", checks.as_real("eps", eps))
    clean, shape = fit(method, F).centers, eps.shape + x.shape[: x.ndim - len(point)]
    if F.dimension == 1 and len(clean) != F.n_groups:
        match = match or "best"

    def rows() -> Iterator[tuple]:
        with progress_bar(int(np.prod(shape)), "fits", progress) as bar:
            for mass in eps.ravel():
                for at in np.reshape(x, (-1, *point)):
                    G = contaminate(F, at, mass, group)
                    found = _refit(method, G)
                    test = error_rate(found, F, match) if F.n_groups > 1 else None
                    training = (
                        None if test is None or group is None else error_rate(found, G, match)
                    )
                    bias = _bias(clean, found.centers, paired=method.supervised)
                    yield found.centers, bias, test, training, found.status
                    bar.update()

    columns: Any = [
        None if column[0] is None else np.reshape(column, shape + np.shape(column[0]))
        for column in zip(*rows(), strict=True)
    ]
    return Curves(*columns)


def _bias(clean: Any, centers: Any, paired: bool) -> float:
    gaps = np.linalg.norm(clean[:, None] - centers[None], axis=2)
    return gaps.diagonal().max() if paired else gaps[linear_sum_assignment(gaps**2)].max()


class _Probe(NamedTuple):
    at: float
    gap: float  # from x to the nearest centre, as a share of that without contamination


def _first_jump(
    method: Method, F: Distribution, group: Any, grid: np.ndarray, place: Callable[[float], tuple]
) -> float:
    """`place` gives x and ε along the path. A fall in the gap is halved until it fades or stays."""
    clean = fit(method, F).centers

    def probe(at: float) -> _Probe:
        x, eps = place(at)
        try:
            centers = _refit(method, contaminate(F, x, eps, group)).centers
        except ValueError as error:
            if not any(status.message in str(error) for status in _COLLAPSED):
                raise
            return _Probe(at, 0.0)
        now, before = (np.linalg.norm(t - np.ravel(x), axis=1).min() for t in (centers, clean))
        return _Probe(at, now / before if before else 1.0)

    def within(low: _Probe, high: _Probe) -> float:
        if not low.gap - high.gap > _LEAP:
            return np.inf
        if high.at - low.at <= _RESOLUTION * high.at:
            return (low.at + high.at) / 2
        middle = probe((low.at + high.at) / 2)
        first = within(low, middle)
        return first if first < np.inf else within(middle, high)

    jumps = (within(low, high) for low, high in pairwise(map(probe, grid)))
    return float(next((jump for jump in jumps if jump < np.inf), np.inf))


def least_eps(method: Method, F: Distribution, x: Any, group: int | None = None) -> float:
    """The least ε at which a centre of the global optimum leaps towards the point x.

    Beyond it a cluster belongs to x, and the test error stays near one of a few values: Genton and
    Lucas's breakdown. It is infinite if the centres only drift, for every ε below 0.95.
    """
    require_model(method, F)
    require_eager("least_eps", method, F, x)
    grid = np.concatenate([[0], np.geomspace(1e-4, 0.04, 6), np.linspace(0.07, 0.95, 23)])
    return _first_jump(method, F, group, grid, lambda eps: (x, eps))


def least_distance(
    method: Method,
    F: Distribution,
    eps: float,
    direction: Any = None,
    origin: Any = None,
    group: int | None = None,
) -> float:
    """The least distance at which a mass ε makes a centre of the global optimum leap towards it.

    Beyond it that centre follows the mass to infinity: Hampel's breakdown, and for the test error
    Genton and Lucas's. It is infinite if there is no leap within 10⁸ spreads of the model.

    Args:
        direction: In which the mass moves; by default along the first axis, upwards.
        origin: From which it moves; by default the mean of the clean centres.

    >>> from jaxgkm import GeneralizedKMeans, Mixture, Normal
    >>> round(least_distance(GeneralizedKMeans(2), Mixture([Normal(-1), Normal(1)]), 0.01), 1)
    13.0
    """
    require_model(method, F)
    require_eager("least_distance", method, F, eps)
    p = F.dimension

    def as_point(name: str, value: Any, default: Any) -> np.ndarray:
        point = np.ravel(checks.as_locations(name, default if value is None else value, p))
        if len(point) != p:
            raise ValueError(f"{name} must be one point, but has shape {np.shape(value)}")
        return point

    start, step = (
        as_point("origin", origin, fit(method, F).centers.mean(axis=0)),
        as_point("direction", direction, np.eye(p)[0]),
    )
    step = step / checks.as_positive("the length of direction", np.linalg.norm(step))
    with eager_float64():
        scale = np.linalg.norm(spread_of(F) * step)
    grid = scale * np.append(np.geomspace(0.25, 64, 17), np.geomspace(256, 1e8, 8))
    return _first_jump(method, F, group, grid, lambda distance: (start + distance * step, eps))
