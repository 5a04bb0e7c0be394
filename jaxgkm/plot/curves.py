"""Curves that are not joined across their jumps."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D
from numpy.lib.stride_tricks import sliding_window_view

from jaxgkm._numerics import checks
from jaxgkm.plot.style import axes_or_new, finish, next_series, text

# A step is a jump if it is this many times as unlike its neighbours as they are unlike each other,
_SURPRISE = 8
# and at least this share of the curve's height.
_LEAST = 0.005


def curve(
    x: Any, y: Any, ax: Axes | None = None, *, jumps: Any = None, label: Any = None, **style: Any
) -> Axes:
    """Any curve, with a gap at each jump. Each call on the same axes takes the next style.

    Args:
        jumps: Where they are; by default they are read from the values, which needs a fine grid.
        label: For the legend. It is shown as plain text.
        style: For matplotlib's `plot`.
    """
    x, y = checks.finite("x", checks.as_real("x", x)), checks.as_real("y", y)
    if x.ndim != 1 or y.shape != x.shape:
        raise ValueError(f"x and y must be vectors of one length, not {x.shape} and {y.shape}")
    order, ax = np.argsort(x, kind="stable"), axes_or_new(ax)
    x, y = x[order], y[order]
    if jumps is None:
        gaps = _sudden_steps(x, y)
    else:
        # A point on a jump belongs to neither side.
        near = 1e-8 * np.ptp(x)
        gaps = np.union1d(*(np.searchsorted(x, np.ravel(jumps) + side) for side in (-near, near)))
    gaps = gaps[(gaps > 0) & (gaps < len(x))]
    style = next_series(ax) | normalize_kwargs(style, Line2D)
    name = None if label is None else text(label)
    ax.plot(np.insert(x, gaps, np.nan), np.insert(y, gaps, np.nan), label=name, **style)
    return finish(ax)


def _sudden_steps(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The points that a jump leads to."""
    finite = np.isfinite(y)
    if finite.sum() < 6:
        return np.zeros(0, int)
    widths, rises = np.diff(x), np.diff(np.where(finite, y, 0))
    slopes = rises / np.where(widths > 0, widths, np.inf)
    # Each step is compared with the five about it, or at an end with the five nearest.
    around = np.pad(sliding_window_view(slopes, 5), [(2, 2), (0, 0)], "edge")
    usual = np.median(around, axis=1)
    spread = np.median(abs(around - usual[:, None]), axis=1)
    excess = abs(rises - usual * widths)
    least = _LEAST * np.ptp(y[finite]) + 1e-9 * abs(y[finite]).max()
    return 1 + np.flatnonzero(excess > np.maximum(_SURPRISE * spread * widths, least))
