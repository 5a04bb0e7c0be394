"""The fewest outliers that send a centre of a fit to data to infinity: Hampel's breakdown."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxgkm._numerics.precision import as_numpy, eager_float64
from jaxgkm._numerics.status import failed
from jaxgkm.distributions import Sample
from jaxgkm.methods import GeneralizedKMeans, Method
from jaxgkm.methods.fitting import as_rows, fitted

# In widths of the data: where the outliers go, and how far a centre that follows them must get.
_FAR, _BROKEN = 1e9, 30.0


@dataclass(frozen=True)
class Breakdown:
    """The fewest outliers that break a fit, and their share of the sample that holds them."""

    count: int
    share: float


def addition(method: Method, data: Any, key: PRNGKeyArray | None = None) -> Breakdown:
    """The fewest rows that break the fit when they are added, in Hampel's sense.

    They are put at one remote point, in each group in turn. A fit is broken if a centre follows
    them, or if it no longer exists. Other placements might need fewer, so this is an upper bound.

    >>> addition(GeneralizedKMeans(2), [1, 2, 3, 11, 12, 13])
    Breakdown(count=1, share=0.14285714285714285)
    """
    return _least(method, data, key, replacing=False)


def replacement(method: Method, data: Any, key: PRNGKeyArray | None = None) -> Breakdown:
    """As `addition`, but the outliers take the place of rows: those of each cluster in turn."""
    return _least(method, data, key, replacing=True)


def _never_yields(method: Method) -> bool:
    """Whether any remote row that is kept wins a centre, if perhaps beyond a float's range."""
    if not isinstance(method, GeneralizedKMeans) or method.k == 1:
        return False
    far, farther = method.penalty(np.array([1e60, 1e120]))
    return bool(farther > far + 1e-9 * abs(far))


def _least(method: Method, data: Any, key: Any, replacing: bool) -> Breakdown:
    with eager_float64():
        sample = as_numpy(as_rows(data, looping="breakdown"))
        x = sample.x.reshape(len(sample.x), -1).astype(float)
        first = as_numpy(fitted(method, sample, key))
        weights = np.ones(len(x)) if sample.weights is None else sample.weights.astype(float)
        if (weights != weights.round()).any():
            raise ValueError("breakdown counts rows, so weights must be whole numbers")
        n, widths = round(weights.sum()), np.ptp(x[weights > 0], axis=0)
        middle = np.median(x[weights > 0], axis=0)
        widths = np.where(widths > 0, widths, widths.max() or 1)
        # Along one axis, so that the outliers do not make the columns collinear.
        rows = np.vstack([x, middle + _FAR * widths * (np.arange(len(widths)) == widths.argmax())])
        own = sample.groups if method.supervised else first.predict(x)
        nearness = np.linalg.norm((x - first.centers[own]) / widths, axis=1)
        kept = np.ones(len(x), bool) if method.supervised else first.labels >= 0

        def samples(count: int) -> Iterator[Sample]:
            for j in range(len(first.centers) if replacing or method.supervised else 1):
                order, left = np.lexsort((nearness, own != j, ~kept)), weights.copy()
                if replacing:
                    left[order] = np.clip(weights[order].cumsum() - count, 0, weights[order])
                groups = np.append(own, own.dtype.type(j)) if method.supervised else None
                yield Sample(rows, np.append(left, count), groups, n_groups=sample.n_groups)

        def breaks(count: int) -> bool:
            # With weights α would split a row, so it is turned into a count.
            counting: Any = method._counting(n if replacing else n + count, x.shape[1])
            if _never_yields(method) and count > (counting.n_trimmed or 0):
                return True
            fits = (counting._fit_sample(spoilt, key) for spoilt in samples(count))
            return any(
                failed(fit.status)
                or (abs(np.asarray(fit.centers) - middle) > _BROKEN * widths.max()).any()
                for fit in fits
            )

        # Few are enough for most methods, so the counts are tried from below.
        most = n if replacing else 100 * n
        bounds = [min(2**power, most) for power in range(most.bit_length() + 1)]
        top = next(filter(breaks, bounds), None)
        if top is None:
            raise ValueError(f"even {most:,} outliers do not break this fit")
        count = bisect_left(range(top), True, lo=max(top // 2, 1), key=breaks)
    return Breakdown(count, count / (n if replacing else n + count))
