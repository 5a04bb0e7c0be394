"""Trimmed likelihood curves, over k and α."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxgkm._numerics.printing import Report, Table, progress_bar
from jaxgkm.methods import GaussianFit, TClust
from jaxgkm.selection.grid import SWEEPS, Grid, as_axis, as_sample, place_of, trimming_axis


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Report):
    """Each array has a row for each k and a column for each trimming level. A failed cell is NaN.

    Attributes:
        levels: The values of α, or of `n_trimmed` if those were given.
        log_likelihood: The sum over the rows that are kept.
        least_weight: The share of the smallest cluster; 0 if one is empty.
        restricted: Whether the restriction is active.
        unrestricted_factor: The ratio that it bounds, as it would be without it.
    """

    k: tuple[int, ...]
    levels: tuple[float, ...]
    log_likelihood: Float[np.ndarray, "k levels"]
    least_weight: Float[np.ndarray, "k levels"]
    restricted: Bool[np.ndarray, "k levels"]
    unrestricted_factor: Float[np.ndarray, "k levels"]
    _name: str
    _grid: Grid

    def fit(self, k: int, level: float) -> GaussianFit:
        """The fit at one point of the curves."""
        return self._grid.fit(place_of("k", k, self.k), place_of(self._name, level, self.levels))

    def _blocks(self) -> Iterator[str | Table]:
        marks = np.char.add(
            np.where(self.restricted, "*", ""), np.where(self.least_weight == 0, "°", "")
        )
        rows = [
            [str(k), *(f"{value:.2f}{mark}" for value, mark in zip(*row, strict=True))]
            for k, *row in zip(self.k, self.log_likelihood, marks, strict=True)
        ]
        head = [f"k \\ {self._name}", *(f"{level:g}" for level in self.levels)]
        yield "Trimmed log-likelihood"
        yield [head, *rows]
        yield "* the restriction is active; ° a cluster is empty"


def likelihood_curves(
    data: Any,
    k: Any = (1, 2, 3, 4),
    alpha: Any = None,
    key: PRNGKeyArray | None = None,
    *,
    n_trimmed: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Curves:
    """The best trimmed log-likelihood of `TClust` for each k and α.

    Choose the least k whose curve the next one barely improves, and the least α from which that is
    so (García-Escudero, Gordaliza, Matrán and Mayo-Iscar, 2011). With free weights, no curve is
    below that of a lower k.

    Args:
        alpha: By default 0, 0.04, …, 0.2.
        n_trimmed: Counts of rows to trim, instead.
        progress: Whether to show a progress bar. By default it appears after five seconds.
        options: For `TClust`, with its defaults.
    """
    ks, (name, levels) = as_axis("k", k), trimming_axis(alpha, n_trimmed, np.arange(6) * 0.04)
    methods = [[TClust(k, **options, **{name: level}) for level in levels] for k in ks]
    grid = Grid(methods, as_sample(data))
    with progress_bar(SWEEPS * len(ks) * len(levels), "searches", progress) as bar:
        grid.search(key, bar)
    values = grid.log_likelihood, grid.least_weight, grid.restricted, grid.unrestricted_factor
    return Curves(ks, levels, *values, name, grid)
