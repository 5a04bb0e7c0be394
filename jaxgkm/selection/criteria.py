"""Penalised likelihoods over k and the restriction factor, and a shortlist of their best fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxgkm._numerics import checks
from jaxgkm._numerics.printing import Report, Table, progress_bar
from jaxgkm.methods import GaussianFit, TClust
from jaxgkm.selection.agreement import adjusted_rand_index
from jaxgkm.selection.grid import SWEEPS, Grid, as_axis, as_sample, place_of

# The likelihood that each criterion's fits maximise.
_FITTED = {"CLACLA": "classification", "MIXMIX": "mixture", "MIXCLA": "mixture"}


class Candidate(NamedTuple):
    """A fit on a shortlist. It keeps much the same partition for the factors in `stable`."""

    k: int
    restr_factor: float
    value: float
    stable: tuple[float, float]
    fit: GaussianFit

    def __repr__(self) -> str:
        low, high = self.stable
        place = f"k = {self.k}, c = {self.restr_factor:g}"
        return f"<{place}: {self.value:.2f}, stable for c from {low:g} to {high:g}>"


@dataclass(frozen=True, eq=False, repr=False)
class Criteria(Report):
    """`values[name]` has a row for each k and a column for each factor, and the least is best. A
    failed cell is NaN."""

    k: tuple[int, ...]
    restr_factor: tuple[float, ...]
    values: dict[str, Float[np.ndarray, "k c"]]
    _grids: dict[str, Grid]

    def _named(self, criterion: str | None) -> str:
        return checks.one_of("criterion", criterion or next(iter(self.values)), *self.values)

    def fit(self, k: int, restr_factor: float, criterion: str | None = None) -> GaussianFit:
        """The fit behind one value. Here and below, the criterion is by default the first."""
        place = place_of("k", k, self.k), place_of("restr_factor", restr_factor, self.restr_factor)
        return self._grids[_FITTED[self._named(criterion)]].fit(*place)

    def best(self, criterion: str | None = None) -> tuple[int, float]:
        """The k and the factor with the least value."""
        i, j = self._ranked(self._named(criterion))[0]
        return self.k[i], self.restr_factor[j]

    def _ranked(self, name: str) -> list[tuple[int, int]]:
        """A fit with an empty cluster is that of a lower k, and so is left out if it can be."""
        values = self.values[name]
        full = self._grids[_FITTED[name]].clusters == np.array(self.k)[:, None]
        counted = np.isfinite(values) & (full | ~full.any(axis=0, keepdims=True))
        return sorted(((i, j) for i, j in np.argwhere(counted).tolist()), key=values.__getitem__)

    def shortlist(
        self, criterion: str | None = None, size: int = 3, agreement: float = 0.7
    ) -> list[Candidate]:
        """Up to `size` of the best fits whose partitions differ (Cerioli, García-Escudero,
        Mayo-Iscar and Riani, 2018).

        Two are the same if their adjusted Rand index is at least `agreement`.
        """
        agreement = checks.probabilities("agreement", checks.as_number("agreement", agreement))
        distinct = self._distinct(self._named(criterion), agreement)
        return list(islice(distinct, checks.as_count("size", size, 1)))

    def _distinct(self, name: str, agreement: float) -> Iterator[Candidate]:
        grid, listed = self._grids[_FITTED[name]], list[tuple[int, int]]()
        labels = cache(lambda place: grid.fit(*place).labels)

        def alike(a: tuple[int, int], b: tuple[int, int]) -> bool:
            return adjusted_rand_index(labels(a), labels(b), grid.sample.weights) >= agreement

        def last_alike(i: int, columns: Sequence[int]) -> float:
            *_, last = takewhile(lambda j: alike((i, columns[0]), (i, j)), columns)
            return self.restr_factor[last]

        for i, j in self._ranked(name):
            if not any(alike((i, j), other) for other in listed):
                listed.append((i, j))
                stable = last_alike(i, range(j, -1, -1)), last_alike(i, range(j, grid.shape[1]))
                value = float(self.values[name][i, j])
                yield Candidate(self.k[i], self.restr_factor[j], value, stable, grid.fit(i, j))

    def _blocks(self) -> Iterator[str | Table]:
        for i, name in enumerate(self.values):
            yield from [""] * (i > 0)
            yield from self._blocks_of(name)
        if len({self.best(name)[0] for name in self.values}) > 1:
            yield ""
            yield "The criteria disagree on k; compare the fits on their shortlists."

    def _blocks_of(self, name: str) -> Iterator[str | Table]:
        k, factor = self.best(name)
        ends = [
            setting
            for setting, value, axis in (("k", k, self.k), ("c", factor, self.restr_factor))
            if value == axis[-1] != axis[0]
        ]
        remark = f"; a larger {' or '.join(ends)} was not tried, and may be better" if ends else ""
        yield f"{name}: least at k = {k}, c = {factor:g}{remark}"
        rows = zip(self.k, self.values[name], strict=True)
        head = ["k \\ c", *(f"{c:g}" for c in self.restr_factor)]
        yield [head, *([str(k), *(f"{v:.2f}" for v in row)] for k, row in rows)]


def _free_parameters(method: TClust, k: np.ndarray, c: np.ndarray, p: int) -> np.ndarray:
    """A restricted eigenvalue counts in part."""
    shared = k * p + (k - 1) * (not method.equal_weights) + k * p * (p - 1) / 2 + 1
    if method.restriction == "eigen":
        return shared + (k * p - 1) * (1 - 1 / c)
    shapes = 1 if method.shape_factor is None else 1 - 1 / method.shape_factor
    return shared + (k - 1) * (1 - c ** (-1 / p)) + k * (p - 1) * shapes


def information_criteria(
    data: Any,
    k: Any = (1, 2, 3, 4, 5),
    restr_factor: Any = (1, 2, 4, 8, 16, 32, 64, 128),
    key: PRNGKeyArray | None = None,
    *,
    criteria: str | Sequence[str] = tuple(_FITTED),
    progress: bool | None = None,
    **options: Any,
) -> Criteria:
    """−2L + v log h for `TClust` at each k and factor, with v free parameters and h rows kept.

    CLACLA takes L from the classification likelihood, and MIXMIX from the mixture likelihood.
    MIXCLA takes the classification likelihood of the mixture's fit, which favours clusters that do
    not overlap.

    Args:
        criteria: Which of them to compute.
        progress: Whether to show a progress bar. By default it appears after five seconds.
        options: For `TClust`, such as `alpha`, with its defaults.
    """
    names = [criteria] if isinstance(criteria, str) else list(criteria)
    for name in names or [""]:
        checks.one_of("each of the criteria", name, *_FITTED)
    if "likelihood" in options:
        raise ValueError('the criteria set the likelihood; give criteria="MIXMIX", say')
    ks, factors, sample = as_axis("k", k), as_axis("restr_factor", restr_factor), as_sample(data)

    def grid_of(likelihood: Any) -> Grid:
        fixed = {"likelihood": likelihood, **options}
        return Grid([[TClust(k, restr_factor=c, **fixed) for c in factors] for k in ks], sample)

    grids = {kind: grid_of(kind) for kind in dict.fromkeys(_FITTED[name] for name in names)}
    with progress_bar(SWEEPS * len(grids) * len(ks) * len(factors), "searches", progress) as bar:
        for grid in grids.values():
            grid.search(key, bar)

    def values(name: str) -> np.ndarray:
        grid, c = grids[_FITTED[name]], np.array(factors, float)[None]
        count = _free_parameters(grid.methods[0][0], grid.clusters, c, sample.dimension)
        likelihood = grid.log_likelihood + (grid.log_certainty if name == "MIXCLA" else 0)
        return -2 * likelihood + count * np.log(grid.kept)

    return Criteria(ks, factors, {name: values(name) for name in names}, grids)
