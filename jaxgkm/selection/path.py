"""One method's fit, followed as α moves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from tqdm.auto import tqdm

from jaxgkm._numerics.printing import Report, Table, progress_bar
from jaxgkm.distributions import Sample
from jaxgkm.error_rates import best_groups
from jaxgkm.methods import Fit, GeneralizedKMeans, TClust, fit
from jaxgkm.selection.agreement import adjusted_rand_index
from jaxgkm.selection.grid import SWEEPS, Grid, as_sample, trimming_axis


@dataclass(frozen=True, eq=False, repr=False)
class Path(Report):
    """Each array leads with the trimming levels. A cluster keeps its number along them.

    Attributes:
        levels: The values of α, or of `n_trimmed` if those were given.
        agreement: The adjusted Rand index of each fit and the next, on the rows that both keep. It
            drops where the clusters are arranged anew.
        fits: As `fit` returns them, with their clusters sorted.
    """

    levels: tuple[float, ...]
    centers: Float[np.ndarray, "levels k p"]
    labels: Int[np.ndarray, "levels n"]
    objective: Float[np.ndarray, " levels"]
    agreement: Float[np.ndarray, " levels-1"]
    fits: tuple[Fit, ...]
    _name: str

    def _blocks(self) -> Iterator[str | Table]:
        head = [self._name, "objective", "agreement with the last", "rows in each cluster"]
        agreement = ["", *(f"{index:.3f}" for index in self.agreement)]
        k = self.centers.shape[1]
        sizes = [
            ", ".join(map(str, np.bincount(row[row >= 0], minlength=k))) for row in self.labels
        ]
        columns = zip(self.levels, self.objective, agreement, sizes, strict=True)
        yield [head, *([f"{a:g}", f"{b:.6g}", *rest] for a, b, *rest in columns)]


def alpha_path(
    method: TClust | GeneralizedKMeans,
    data: Any,
    alpha: Any = None,
    key: PRNGKeyArray | None = None,
    *,
    n_trimmed: Any = None,
    progress: bool | None = None,
) -> Path:
    """The method's best fit at each α, which replaces its own.

    Args:
        alpha: By default 0, 0.02, …, 0.2.
        n_trimmed: Counts of rows to trim, instead.
        progress: Whether to show a progress bar. By default it appears after five seconds.
    """
    if type(method) not in (TClust, GeneralizedKMeans):
        raise ValueError(f"method must be a TClust or a GeneralizedKMeans, not {method!r}")
    (name, levels), sample = trimming_axis(alpha, n_trimmed, np.arange(11) * 0.02), as_sample(data)
    options = {a: b for a, b in vars(method).items() if a not in ("alpha", "n_trimmed", "trims")}
    methods: list = [type(method)(**options, **{name: level}) for level in levels]
    with progress_bar(SWEEPS * len(levels), "searches", progress) as bar:
        if isinstance(method, TClust):
            grid = Grid([methods], sample)
            grid.search(key, bar)
            fits: list = [grid.fit(0, j) for j in range(len(levels))]
        else:
            fits = _kmeans_path(methods, sample, key, bar)

    weights = np.ones(len(sample.x)) if sample.weights is None else sample.weights
    k, centers, labels, agreement = method.k, [fits[0].centers], [fits[0].labels], []
    for following in fits[1:]:
        both = (labels[-1] >= 0) & (following.labels >= 0) & (weights > 0)
        old, new = labels[-1][both], following.labels[both]
        overlaps = np.bincount(old * k + new, weights[both] / weights.max(), k * k)
        names = np.asarray(best_groups(jnp.asarray(overlaps.reshape(k, k), np.float32)))
        centers.append(following.centers[np.argsort(names)])
        labels.append(np.append(names, np.int32(-1))[following.labels])
        agreement.append(adjusted_rand_index(old, new, weights[both]) if both.any() else np.nan)
    objective = np.array([each.objective for each in fits])
    return Path(
        levels,
        np.stack(centers),
        np.stack(labels),
        objective,
        np.array(agreement),
        tuple(fits),
        name,
    )


def _kmeans_path(
    methods: list[GeneralizedKMeans], sample: Sample, key: PRNGKeyArray | None, bar: tqdm
) -> list[Fit]:
    """A search at each level; then runs from the neighbours' centres, up the levels and down."""
    fits = []
    for method in methods:
        fits.append(fit(method, sample, key))
        bar.update()
    order = range(len(methods))
    for source, j in *pairwise(order), *pairwise(order[::-1]):
        if not fits[j].proven:
            rival = fit(methods[j], sample, init=fits[source])
            fits[j] = rival if rival.objective < fits[j].objective * (1 - 1e-9) else fits[j]
    bar.update(len(methods))
    return fits
