"""Pictures for choosing a model, and for judging its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxgkm import selection
from jaxgkm.methods import Fit
from jaxgkm.plot.fits import label_styles
from jaxgkm.plot.style import GREY, axes_or_new, finish, marker_style, next_series
from jaxgkm.robustness.diagnostics import RowInfluence

_NAMED_ROWS = 5


def _require(name: str, value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be what {source} returns, not a {type(value).__name__}")


def _for_each_k(ax: Axes | None, ks: Sequence[int], x: Sequence[float], rows: np.ndarray) -> Axes:
    ax = axes_or_new(ax)
    for k, row in zip(ks, rows, strict=True):
        ax.plot(x, row, label=f"k = {k}", markersize=4.5, **next_series(ax, marked=True))
    return ax


def _ring(ax: Axes, x: Any, y: Any, label: str) -> None:
    if np.size(x):
        ax.scatter(x, y, 110, facecolors="none", edgecolors=GREY, linewidths=0.8, label=label)


def likelihood_curves(curves: selection.Curves, ax: Axes | None = None) -> Axes:
    """A curve over α for each k. A ring marks a fit whose restriction is active."""
    _require("curves", curves, selection.Curves, "selection.likelihood_curves")
    ax = _for_each_k(ax, curves.k, curves.levels, curves.log_likelihood)
    rows, columns = np.nonzero(curves.restricted)
    _ring(ax, np.take(curves.levels, columns), curves.log_likelihood[rows, columns], "restricted")
    name = "α" if curves._name == "alpha" else "rows trimmed"
    return finish(ax, xlabel=name, ylabel="trimmed log-likelihood")


def criteria(
    criteria: selection.Criteria, criterion: str | None = None, ax: Axes | None = None
) -> Axes:
    """One criterion, by default the first, over the restriction factor for each k."""
    _require("criteria", criteria, selection.Criteria, "selection.information_criteria")
    name, factors = criteria._named(criterion), criteria.restr_factor
    values, (k, factor) = criteria.values[name], criteria.best(name)
    ax = _for_each_k(ax, criteria.k, factors, values)
    _ring(ax, factor, values[criteria.k.index(k), factors.index(factor)], "best")
    ax.set_xscale("log")
    ax.set_xticks(factors, [f"{c:g}" for c in factors])
    ax.minorticks_off()
    return finish(ax, xlabel="restriction factor", ylabel=f"{name} (least is best)")


def doubts(fit: Fit, data: Any, threshold: float = 0.1, ax: Axes | None = None) -> Axes:
    """Each row's discriminant factor, sorted within its cluster. Above the line it is doubtful."""
    factors, doubtful = selection.discriminant_factors(fit, data, threshold)
    ax, start, edge = axes_or_new(ax), 0, np.log(threshold)
    for j, style in label_styles(fit).items():
        own = np.sort(factors[(fit.labels == j) & np.isfinite(factors)])
        if own.size:
            ax.scatter(start + np.arange(len(own)), own, 10, **style)
        start += len(own)
    ax.axhline(edge, color="black", linewidth=0.8, label=f"{doubtful.sum():,} doubtful above")
    # Factors reach the thousands, but those near 0 are the ones that matter.
    ax.set_yscale("symlog", linthresh=max(-edge, 1))
    ax.yaxis.set_major_formatter(lambda y, _: f"{y:g}".replace("-", "−"))
    ax.set_ylim(1.3 * np.min(factors, where=np.isfinite(factors), initial=edge) - 0.1, 0.2)
    return finish(ax, xlabel="rows, by cluster and factor", ylabel="discriminant factor")


def row_influence(diagnostic: RowInfluence, ax: Axes | None = None) -> Axes:
    """Each row's influence against its robust distance, with the worst rows' numbers.

    An infinite influence is drawn as a triangle at the top.
    """
    _require("diagnostic", diagnostic, RowInfluence, "row_influence")
    ax, distance, infinite = axes_or_new(ax), diagnostic.distance, np.isinf(diagnostic.influence)
    top = 1.3 * np.max(diagnostic.influence[~infinite], initial=diagnostic.influence_cutoff)
    influence = np.where(infinite, top, diagnostic.influence)
    kinds = {
        "regular": (~diagnostic.outlying & ~diagnostic.influential, marker_style(0)),
        "harmless outlier": (diagnostic.harmless, marker_style(2)),
        "influential": (diagnostic.influential & ~infinite, marker_style(1) | {"marker": "D"}),
        "infinite influence": (infinite, marker_style(6) | {"marker": "^"}),
    }
    for label, (rows, style) in kinds.items():
        if rows.any():
            ax.scatter(distance[rows], influence[rows], 12, label=label, **style)
    for i in np.lexsort((-distance, -influence))[:_NAMED_ROWS]:
        if diagnostic.influential[i]:
            place = distance[i], influence[i]
            ax.annotate(str(i), place, (4, 3), textcoords="offset points", fontsize="x-small")
    ax.axvline(diagnostic.distance_cutoff, color=GREY, linewidth=0.8)
    ax.axhline(diagnostic.influence_cutoff, color=GREY, linewidth=0.8)
    return finish(ax, xlabel="robust distance", ylabel="influence")
