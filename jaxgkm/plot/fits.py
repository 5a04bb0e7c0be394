"""Rows, and the clusters that a fit makes of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from contourpy import contour_generator
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxgkm._numerics import frames
from jaxgkm._numerics.status import failed, report
from jaxgkm.distributions import Distribution, Sample
from jaxgkm.distributions.sample import as_distribution
from jaxgkm.methods import DiscriminantFit, Fit, GaussianFit
from jaxgkm.methods.fitting import as_rows
from jaxgkm.methods.summary import cluster_name
from jaxgkm.plot import views
from jaxgkm.plot.style import COLORS, GREY, axes_or_new, finish, marker_style, text
from jaxgkm.plot.views import View, column_labels

Styles = dict[int, dict[str, Any]]

_APART = {"color": GREY, "marker": "x", "linewidths": 0.8}
_CENTERS: Any = {"color": "black", "edgecolors": "white", "marker": "P", "s": 80, "zorder": 4}
_BOUNDARY: Any = {"color": "black", "linewidth": 0.8}
_MOST_NAMED, _GRID = 10, 300
# Without trimming, an ellipse is at this Mahalanobis distance.
_DISTANCE = 2.0


def _styles(names: Sequence[str], apart: str) -> Styles:
    few = len(names) <= _MOST_NAMED
    styles = {j: marker_style(j) | {"label": name if few else None} for j, name in enumerate(names)}
    return styles | {-1: _APART | {"label": apart}}


def label_styles(fit: Fit) -> Styles:
    kind = "" if fit.group_names else "group " if fit.rule.names_groups else "cluster "
    return _styles([text(kind + cluster_name(fit, j)) for j in range(len(fit.centers))], "trimmed")


def sample(data: Any, ax: Axes | None = None, *, columns: Sequence[Any] = (0, 1)) -> Axes:
    """The rows of a `Sample`, by group: two of its `columns`, or on the line a histogram."""
    rows = as_rows(data)
    labels = np.zeros(len(rows.x), int) if rows.groups is None else np.asarray(rows.groups)
    names = rows.group_names or [f"group {j}" for j in range(rows.n_groups)]
    styles = (
        {0: marker_style(0)} if rows.groups is None else _styles([*map(text, names)], "no group")
    )
    if rows.dimension == 1:
        ax = _histogram(axes_or_new(ax), rows, labels, styles)
        return finish(ax, xlabel=column_labels(rows.columns, 1)[0])
    view = views.of_columns(columns, rows.columns, np.zeros(rows.dimension))
    ax = _scatter(axes_or_new(ax), view(np.asarray(rows.x)), labels, styles)
    return finish(ax, xlabel=view.labels[0], ylabel=view.labels[1])


def fit(
    fit: Fit,
    data: Any = None,
    ax: Axes | None = None,
    *,
    columns: Sequence[Any] | None = None,
    boundaries: bool = True,
    ellipses: bool = True,
) -> Axes:
    """A fit's centres, boundaries and trimming edges, over the rows by cluster.

    For p > 2 all is projected on the plane that best separates the centres. An ellipse is then
    the shadow of the edge, so a trimmed row can lie inside it; and the boundaries are those within
    that plane.

    Args:
        data: The rows that were fitted, or any others. On the line, it may be a distribution.
        columns: Two names or numbers, to look at those columns instead.
        ellipses: Whether to draw where each cluster starts to trim, or for a fit with covariances
            that does not trim, a Mahalanobis distance of 2.
    """
    if not isinstance(fit, Fit) or fit.status is None or fit.is_batch:
        raise ValueError("fit must be one Fit, as jaxgkm.fit returns")
    if failed(fit.status):
        report(fit.status, "draw a failed fit")
    F: Any = None
    if data is not None:
        F = as_distribution("data", frames.by_name("data", data, fit.columns))
        F = F._in_terms_of("data", fit.columns, fit.group_names)
    names, p = fit.columns or (F and F.columns), fit.centers.shape[1]
    labels = _labels(fit, F) if isinstance(F, Sample) else None
    if p == 1:
        ax = _on_line(axes_or_new(ax), fit, F, labels, boundaries, ellipses)
        return finish(ax, xlabel=column_labels(names, 1)[0])

    x = None if labels is None else np.asarray(F.x, float)
    if columns is None and p > 2:
        view = views.of_fit(fit, x)
    else:
        middle = np.average(fit.centers, 0, views.weights_of(fit))
        view = views.of_columns((0, 1) if columns is None else columns, names, middle)
    ax, centers = axes_or_new(ax), view(np.asarray(fit.centers, float))
    if x is not None and labels is not None:
        _scatter(ax, view(x), labels, label_styles(fit))
    else:
        reach = np.ptp(centers, axis=0).max() or 1.0
        ax.update_datalim([centers.min(axis=0) - reach, centers.max(axis=0) + reach])
    ax.scatter(*centers[_used(fit)].T, label="centres", **_CENTERS)
    if ellipses:
        _ellipses(ax, fit, view, centers)
    if boundaries and _used(fit).sum() > 1:
        _boundaries(ax, fit, view)
    return finish(ax, xlabel=view.labels[0], ylabel=view.labels[1])


def _used(fit: Fit) -> np.ndarray:
    """An empty cluster's centre means nothing."""
    return views.weights_of(fit) > 0


def _labels(fit: Fit, rows: Sample) -> np.ndarray:
    """The fit's own if these are its rows: at the edge, `is_trimmed` may decide otherwise."""
    nearest, trimmed, own = fit.predict(rows.x), fit.is_trimmed(rows.x), np.asarray(fit.labels)
    if own.shape == nearest.shape:
        gone = own < 0
        if (gone | (own == nearest)).all() and (gone & trimmed).sum() >= (gone ^ trimmed).sum():
            return own
    return np.where(trimmed, -1, nearest)


def _scatter(ax: Axes, places: np.ndarray, labels: np.ndarray, styles: Styles) -> Axes:
    size = np.clip(8000 / len(places), 2, 16)
    for j, style in styles.items():
        if (own := labels == j).any():
            area = size if j >= 0 else max(size, 10)
            ax.scatter(places[own, 0], places[own, 1], area, rasterized=len(places) > 5000, **style)
    return ax


def _histogram(ax: Axes, rows: Sample, labels: np.ndarray, styles: Styles) -> Axes:
    """Rows that are apart are marked on the axis, where even one shows."""
    x, weights = np.asarray(rows.x), np.ones(len(labels)) if rows.weights is None else rows.weights
    kept = x[labels >= 0]
    bins, below = np.histogram_bin_edges(kept, int(np.clip(2 * len(kept) ** 0.5, 10, 100))), 0
    for j, style in styles.items():
        if not (own := labels == j).any():
            continue
        if j < 0:
            ax.scatter(x[own], 0 * x[own], 20, clip_on=False, zorder=3, **style)
            continue
        top = below + np.histogram(x[own], bins, weights=np.asarray(weights)[own])[0]
        options = {"color": style["color"], "label": style.get("label"), "alpha": 0.75}
        ax.stairs(top, bins, baseline=below, fill=True, **options)
        below = top
    ax.set(ylabel="rows", ylim=(0, None))
    return ax


def _on_line(
    ax: Axes, fit: Fit, F: Distribution | None, labels: Any, boundaries: bool, edges: bool
) -> Axes:
    centers = np.asarray(fit.centers)[:, 0]
    if isinstance(F, Sample):
        _histogram(ax, F, labels, label_styles(fit))
    elif F is not None:
        x = np.linspace(F.quantile(0.001), F.quantile(0.999), 600)
        ax.plot(x, F.pdf(x), color="black", label="density")
        ax.set(ylabel="density", ylim=(0, None))
    used = centers[_used(fit)]
    ax.scatter(used, 0 * used, label="centres", clip_on=False, **_CENTERS)
    x = np.linspace(*ax.get_xlim(), 20_001)
    lines = {
        "boundary": (boundaries, fit.predict(x), "-"),
        "trimming edge": (edges, fit.is_trimmed(x), "--"),
    }
    for label, (wanted, sides, dashes) in lines.items():
        for i, at in enumerate(x[1:][sides[1:] != sides[:-1]] if wanted else ()):
            ax.axvline(at, linestyle=dashes, label=None if i else label, **_BOUNDARY)
    return ax


def _ellipses(ax: Axes, fit: Fit, view: View, centers: np.ndarray) -> None:
    k, p = fit.centers.shape
    shapes = getattr(fit, "covariances", None)
    trims = fit.radius is not None and (fit.labels is None or (fit.labels < 0).any())
    if shapes is None and not trims:
        return
    shapes = view.axes.T @ (np.tile(np.eye(p), (k, 1, 1)) if shapes is None else shapes) @ view.axes
    radii = np.broadcast_to(np.asarray(fit.radius if trims else _DISTANCE), k)
    angles = np.linspace(0, 2 * np.pi, 200)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    for j in np.flatnonzero(_used(fit)):
        edge = centers[j, :, None] + radii[j] * np.linalg.cholesky(shapes[j]) @ circle
        ax.plot(*edge, color=COLORS[j % len(COLORS)], linewidth=1, linestyle="--")
    name = "trimming edge" if trims else f"distance {_DISTANCE:g}"
    ax.plot([], [], color=GREY, linewidth=1, linestyle="--", label=name)


def _boundaries(ax: Axes, fit: Fit, view: View) -> None:
    """Each is where one cluster's lead over its best rival is 0."""
    ax.autoscale_view()
    limits = np.array([ax.get_xlim(), ax.get_ylim()])
    # Wider than the view, which a shared axis or an equal aspect may yet enlarge.
    steps = limits.mean(axis=1) + np.outer(np.linspace(-1.5, 1.5, 2 * _GRID), np.diff(limits))
    grid = np.stack(np.meshgrid(*steps.T), axis=-1)
    scores = _scores(fit, view.origin + grid.reshape(-1, 2) @ view.basis)[:, _used(fit)]
    second, first = np.sort(scores)[:, -2:].T
    lines: list[Any] = []
    for own in scores.T[:-1]:
        lead = own - np.where(own == first, second, first)
        lines += contour_generator(steps[:, 0], steps[:, 1], lead.reshape(grid.shape[:2])).lines(
            0.0
        )
    label = "boundary" if len(view.origin) == 2 else "boundary in this plane"
    ax.add_collection(LineCollection(lines, label=label, **_BOUNDARY), autolim=False)


def _scores(fit: Fit, x: np.ndarray) -> np.ndarray:
    if isinstance(fit, GaussianFit):
        return np.asarray(fit.log_densities(x))
    if isinstance(fit, DiscriminantFit):
        return x @ np.asarray(fit.coefficients).T + np.asarray(fit.intercepts)
    return -np.asarray(fit.distances(x))
