"""Refits of changed data, with their clusters matched to the first fit's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree
lazy from scipy.optimize import linear_sum_assignment

from jaxgkm._numerics import checks, devices
from jaxgkm._numerics.precision import as_numpy, eager_float64
from jaxgkm._numerics.printing import Report, Table, progress_bar
from jaxgkm._numerics.recipes import require_same_on_each_host
from jaxgkm._numerics.status import Status, failed, report_batch
from jaxgkm.distributions import Sample
from jaxgkm.distributions.contamination import as_group
from jaxgkm.methods import Fit, Method
from jaxgkm.methods.base import key_or_default
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.fitting import as_rows, fit_each, fitted
from jaxgkm.methods.summary import cluster_name
from jaxgkm.robustness.asymptotics import Statistic, centers_of
from jaxgkm.robustness.influence import Functional, real_parts

# The numbers in the samples that are held at one time.
_VALUES = 2**20
_OF_ROWS = "labels", "posteriors", "mahalanobis"
_OF_CLUSTERS = "centers", "weights", "covariances", "radius"


def _matched(fits: Any, first: Fit, labels: np.ndarray | None, weights: Any) -> Fit:
    """Pair the nearest centres; or, given the first fit's `labels` for the rows of each sample, the
    clusters that share the most rows, which no units affect."""
    count, k = fits.centers.shape[:2]
    gaps = np.nan_to_num(first.centers[None, :, None] - fits.centers[:, None].astype(float))
    costs = ((gaps / (abs(gaps).max(axis=(1, 2, 3), keepdims=True) + 1e-300)) ** 2).sum(axis=3)
    if labels is not None:
        cells = (np.arange(count)[:, None] * (k + 1) + labels + 1) * (k + 1) + fits.labels + 1
        counts = np.bincount(
            cells.ravel(), weights if weights is None else weights.ravel(), count * (k + 1) ** 2
        )
        costs = 1e-6 * costs - counts.reshape(count, k + 1, k + 1)[:, 1:, 1:]
    # Mostly each cluster's own best partner is free.
    partners = costs.argmin(axis=2)
    for i in np.flatnonzero((np.sort(partners) != np.arange(k)).any(axis=1)):
        partners[i] = linear_sum_assignment(costs[i])[1]
    order = np.arange(count)[:, None], partners
    moved: Any = {name: getattr(fits, name, None) for name in _OF_CLUSTERS}
    return replace(fits, **{name: a[order] for name, a in moved.items() if np.ndim(a) > 1})


def _refits(
    method: Method,
    sample: Sample,
    first: Fit,
    batches: Callable[[range], tuple[Batch, Any]],
    numbers: range,
    key: Any,
    progress: bool | None,
) -> Fit:
    """`batches` gives some of the samples, and any labels for `_matched`."""
    count, width = len(numbers), np.size(sample.x) + 4 * len(first.centers) * len(sample.x)
    room = _VALUES * (1 if devices.on_cpu() else 2**7)
    size = min(count, len(devices.local_devices()) * max(4, room // width))

    def parts() -> Iterator[Fit]:
        with progress_bar(count, "fits", progress) as bar:
            for start in range(0, count, size):
                batch, labels = batches(numbers[start : start + size])
                fits = fit_each(method, batch, key, n_groups=sample.n_groups, most=size)
                if not method.supervised:
                    fits = _matched(fits, first, labels, batch.weights)
                bar.update(len(batch.x))
                yield fits._with(**dict.fromkeys(_OF_ROWS))

    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts())


@dataclass(frozen=True, repr=False)
class Bootstrap(Report):
    """What `bootstrap` returns. Its summaries are of the centres, or of any other `statistic`.

    Attributes:
        fit: To the data itself.
        fits: To every resample, along a first axis, with the clusters matched to those of `fit`.
            What belongs to rows is left out.
    """

    fit: Fit
    fits: Fit

    @property
    def failed(self) -> Bool[np.ndarray, " replicates"]:
        """The resamples with no fit, or with an empty cluster. Summaries leave them out."""
        return failed(self.fits.status) | (self.fits.status == Status.EMPTY_CLUSTER)

    @property
    def n_failed(self) -> int:
        return int(self.failed.sum())

    def values(self, statistic: Statistic = centers_of) -> Float[np.ndarray, "replicates *shape"]:
        """For each resample that did not fail. The statistic must be a JAX function of one fit."""
        if len(self.failed) - self.n_failed < 2:
            code = np.bincount(self.fits.status).argmax()
            raise ValueError(f"fewer than two resamples have a fit: {Status(int(code)).message}")
        if statistic is centers_of:
            return np.asarray(self.fits.centers)[~self.failed]
        with eager_float64():
            return np.asarray(
                jax.vmap(statistic)(jax.tree.map(lambda a: a[~self.failed], self.fits))
            )

    def standard_errors(self, statistic: Statistic = centers_of) -> Float[np.ndarray, "k p"]:
        return self.values(statistic).std(axis=0, ddof=1)

    def interval(
        self, level: float = 0.95, statistic: Statistic = centers_of
    ) -> Float[np.ndarray, "2 k p"]:
        """The lower and the upper ends of percentile intervals."""
        checks.require(
            "level", checks.as_number("level", level), lambda q: (q > 0) & (q < 1), "in (0, 1)"
        )
        return np.quantile(self.values(statistic), [(1 - level) / 2, (1 + level) / 2], axis=0)

    def _blocks(self) -> Iterator[str | Table]:
        yield f"{len(self.failed):,} resamples, of which {self.n_failed:,} failed"
        if len(self.failed) - self.n_failed < 2:
            return
        numbers: Any = self.fit.centers, self.standard_errors(), *self.interval()
        columns = self.fit.columns or range(self.fit.centers.shape[1])
        rows = [
            [cluster_name(self.fit, j), str(columns[q]), *(f"{a[j, q]:.5g}" for a in numbers)]
            for j, q in np.ndindex(self.fit.centers.shape)
        ]
        yield [["cluster", "column", "centre", "s.e.", "2.5%", "97.5%"], *rows]


def bootstrap(
    method: Method,
    data: Any,
    replicates: int = 1000,
    key: PRNGKeyArray | None = None,
    *,
    progress: bool | None = None,
) -> Bootstrap:
    """Draw rows with replacement, and search each resample in full.

    Resamples are spread over the cores, devices and hosts as by `simulate`.

    Weights are frequencies: a resample has as many rows as their total. Rows keep their groups. A
    resample that fails is counted and warned of.

    Args:
        key: For the resamples, and for each search.
        progress: Whether to show a bar; by default after five seconds.
    """
    replicates = checks.as_count("replicates", replicates, 2)
    with eager_float64():
        sample = as_numpy(as_rows(data, looping="bootstrap"))
        first, n = as_numpy(fitted(method, sample, key)), len(sample.x)
        total = n if sample.weights is None else round(sample.weights.sum(dtype=float))
        if sample.weights is not None and total < (sample.weights > 0).sum():
            raise ValueError(
                f"too few rows to resample: weights count as numbers of rows, but their total is"
                f" {sample.weights.sum():g} for {n} rows; scale them to the size of the sample"
            )
        key = key_or_default(key)
        job = {"method": method, "data": sample, "replicates": replicates, "key": key}
        require_same_on_each_host("bootstrap", job)
        seed = np.asarray(jax.random.key_data(key))

        def batches(part: range) -> tuple[Batch, Any]:
            rows: Any = _drawn(sample.weights, n, total, seed, part)
            weights: Any = None
            if sample.weights is not None:
                rows, weights = np.broadcast_to(np.arange(n), rows.shape), rows.astype(float)
            groups = None if sample.groups is None else sample.groups[rows]
            return Batch(sample.x[rows], weights, groups), first.labels[rows]

        own = devices.share(range(replicates), devices.host_index(), devices.host_count())
        fits = devices.from_each_host(_refits(method, sample, first, batches, own, key, progress))
        fits = jax.tree.map(lambda a: np.concatenate(a)[:replicates], fits)
    report_batch(fits.status)
    return Bootstrap(first, fits._named(first.columns, first.group_names))


def _drawn(weights: Any, n: int, total: int, seed: np.ndarray, resamples: range) -> np.ndarray:
    """The rows of each resample; or with weights, how often each row is drawn.

    Each block of resamples has its own generator, so that any host can draw any of them.
    """
    size = int(np.clip(2**15 // n, 1, 256))
    shares = None if weights is None else weights / weights.sum(dtype=float)

    def block(number: int) -> np.ndarray:
        rng = np.random.default_rng([*seed, number])
        return (
            rng.integers(n, size=(size, n))
            if shares is None
            else rng.multinomial(total, shares, size)
        )

    blocks = range(resamples.start // size, -(-resamples.stop // size))
    return np.concatenate([*map(block, blocks)])[resamples.start % size :][: len(resamples)]


def sensitivity_curve(
    functional: Method | Functional,
    data: Any,
    x: Float[ArrayLike, "m *p"],
    group: int | None = None,
    key: PRNGKeyArray | None = None,
) -> PyTree[Float[Array, "m ..."]]:
    """(n + 1) (T(data and x) − T(data)) for each point x: the influence of one more row, refitted.

    Args:
        functional: A method, whose centres are then T, with their clusters matched; or any function
            of a `Sample`, as for `influence`.
        group: The group that x belongs to.

    >>> from jaxgkm import GeneralizedKMeans
    >>> sensitivity_curve(GeneralizedKMeans(1), [1, 2, 3], [2, 10]).ravel()
    array([0., 8.])
    """
    with eager_float64():
        sample = as_numpy(as_rows(data, looping="sensitivity_curve"))
        x, point = (
            sample._locations("x", x),
            checks.point_shape(sample.dimension),
        )
        points, label = np.reshape(x, (-1, *point)), as_group(sample, group)
        weights = None if sample.weights is None else np.append(sample.weights, np.ones(1))
        groups = None if sample.groups is None else np.append(sample.groups, np.int32(label))

        def with_each(points: np.ndarray) -> Any:
            rows = np.broadcast_to(sample.x, (len(points), *sample.x.shape))
            return np.concatenate([rows, points[:, None]], axis=1)

        if isinstance(functional, Method):
            if functional.supervised and group is None:
                raise ValueError(f"{type(functional).__name__} needs the group of x; pass `group=`")
            first = as_numpy(fitted(functional, sample, key))

            def batches(part: range) -> tuple[Batch, None]:
                others = jax.tree.map(lambda a: np.tile(a, (len(part), 1)), (weights, groups))
                return Batch(with_each(points[part]), *others), None

            fits = _refits(functional, sample, first, batches, range(len(points)), key, None)
            report_batch(fits.status)
            before, after = first.centers, fits.centers
        else:
            samples = (
                sample._with(x=with_each(point[None])[0], weights=weights, groups=groups)
                for point in points
            )
            before = as_numpy(real_parts(functional(sample)))
            after = jax.tree.map(lambda *a: np.stack(a), *map(real_parts, map(functional, samples)))
    size = len(sample.x) + 1 if weights is None else weights.sum()
    curve = jax.tree.map(lambda a, b: size * (a - b), after, before)
    return curve if np.shape(x) != point else jax.tree.map(lambda leaf: leaf[0], curve)
