"""Influence functions, on the line and in a plane."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from jaxgkm._numerics import checks
from jaxgkm._numerics.precision import as_numpy, compiled, eager_float64
from jaxgkm.distributions import Distribution
from jaxgkm.distributions.base import require_distribution
from jaxgkm.distributions.cloud import cloud
from jaxgkm.plot.curves import curve
from jaxgkm.plot.style import axes_or_new, finish, level
from jaxgkm.plot.views import column_labels
from jaxgkm.robustness import influence as influences
from jaxgkm.robustness.jumps import find_jumps

_NAMES = {1: "IF(x)", 2: "IF2(x)"}


def influence(
    functional: influences.Functional,
    F: Distribution,
    x: Any = None,
    order: int = 1,
    group: Any = None,
    ax: Axes | None = None,
    *,
    label: Any = None,
    **style: Any,
) -> Axes:
    """A curve for each number that the functional returns, with a gap at each jump.

    The jumps are searched for between the points, so a coarse grid finds them too.

    Args:
        x: The points; by default 600 over the bulk of F. In p dimensions, use `influence_surface`.
        label: For the legend: one name, or a list with one for each curve.
        style: For matplotlib's `plot`.
    """
    require_distribution("F", F)
    if F.dimension > 1:
        raise ValueError(f"F has p = {F.dimension}; use influence_surface")
    x = _across(_bulk(F)[:, 0], 600) if x is None else np.unique(F._locations("x", x))
    at = _columns(functional, F, order, group)
    values = at(x.astype(float))
    count = values.shape[1]
    labels = label if isinstance(label, list) else [label] * count
    if not isinstance(label, list) and count > 1:
        labels = [f"{label or 'output'} {j}" for j in range(count)]
    if len(labels) != count:
        raise ValueError(f"label has {len(labels)} names, but there are {count} curves")
    floor = 1e-3 * abs(values).max(axis=0) + 1e-9 * abs(values).max() + np.finfo(float).tiny
    jumps, ax = find_jumps(at, x.astype(float), floor), axes_or_new(ax)
    level(ax, 0)
    for y, name in zip(values.T, labels, strict=True):
        curve(x, y, ax, jumps=jumps, label=name, **style)
    return finish(ax, xlabel=column_labels(F.columns, 1)[0], ylabel=_NAMES[order])


def influence_surface(
    functional: influences.Functional,
    F: Distribution,
    x: Any = None,
    y: Any = None,
    order: int = 1,
    group: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A map of the influence on one number, over the first two coordinates, with a colour bar.

    Any further coordinates are at the middle of F.

    Args:
        x: The grid's first coordinates; by default 200 over the bulk of F.
        y: Its second; by default the same as x if that is given.
    """
    require_distribution("F", F)
    if F.dimension == 1:
        raise ValueError("F is on the line; use influence")
    bulk = _bulk(F)
    x, y = (
        _across(bulk[:, q], 200) if steps is None else checks.as_locations("xy"[q], steps)
        for q, steps in enumerate([x, x if y is None else y])
    )
    points = np.tile(bulk.mean(axis=0), (len(y), len(x), 1))
    points[..., 0], points[..., 1] = np.meshgrid(x, y)
    values = _columns(functional, F, order, group)(points.reshape(-1, F.dimension))
    if values.shape[1] != 1:
        raise ValueError(f"the functional must return one number, but returns {values.shape[1]}")
    top, ax = abs(values).max(), axes_or_new(ax)
    signed = values.min() < -1e-6 * top
    colors: Any = {"cmap": "RdBu_r", "vmin": -top} if signed else {"cmap": "viridis", "vmin": 0}
    mesh = ax.pcolormesh(x, y, values.reshape(len(y), -1), vmax=top, rasterized=True, **colors)
    ax.figure.colorbar(mesh, ax=ax, label=_NAMES[order])
    across, up, *_ = column_labels(F.columns, F.dimension)
    return finish(ax, xlabel=across, ylabel=up)


def _columns(
    functional: influences.Functional, F: Distribution, order: int, group: Any
) -> Callable[[np.ndarray], np.ndarray]:
    def at(x: np.ndarray) -> np.ndarray:
        leaves = jax.tree.leaves(influences.influence(functional, F, x, order, group))
        return np.hstack([leaf.reshape(len(x), -1) for leaf in leaves])

    return at


def _across(ends: np.ndarray, count: int) -> np.ndarray:
    return np.linspace(ends[0], ends[1], count)


def _bulk(F: Distribution) -> np.ndarray:
    """The low and the high ends, in each coordinate, of a box about nearly all the mass."""
    with eager_float64():
        points, masses = as_numpy(_cloud(F))
    low, high = np.quantile(points, [0.02, 0.98], axis=0, weights=masses, method="inverted_cdf")
    return np.array([low - (high - low) / 3, high + (high - low) / 3])


@compiled
def _cloud(F: Distribution) -> tuple[jax.Array, jax.Array]:
    return cloud(F._measure())
