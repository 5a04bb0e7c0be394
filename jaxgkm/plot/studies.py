"""Monte Carlo means, with their error bars."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxgkm._numerics import checks
from jaxgkm.plot.style import axes_or_new, finish, next_series, text
from jaxgkm.simulation import Study


def estimates(
    x: Any, mean: Any, se: Any, ax: Axes | None = None, *, label: Any = None, width: float = 2.0
) -> Axes:
    """One series of means, with bars of `width` standard errors to each side."""
    ax, name = axes_or_new(ax), None if label is None else text(label)
    style: Any = next_series(ax, marked=True) | {"linestyle": "none"}
    errors = checks.as_positive("width", width) * np.asarray(se)
    ax.errorbar(x, mean, errors, label=name, capsize=3, markersize=4.5, **style)
    return finish(ax)


def study(
    study: Study, statistic: str = "test_error", ax: Axes | None = None, *, width: float = 2.0
) -> Axes:
    """Each method's mean in each scenario, with bars of `width` standard errors to each side.

    A mean that leaves out failed replicates is marked with their count.
    """
    if not isinstance(study, Study):
        raise ValueError(f"study must be what simulate returns, not a {type(study).__name__}")
    places, count = np.arange(len(study.scenarios)), len(study.methods)
    table = np.array([[study[s, m, statistic] for s in study.scenarios] for m in study.methods])
    ax = axes_or_new(ax)
    for j, (method, (mean, se, n_failed)) in enumerate(zip(study.methods, table.mT, strict=True)):
        x = places + 0.6 * (j - (count - 1) / 2) / count
        estimates(x, mean, se, ax, label=method, width=width)
        for i in np.flatnonzero(n_failed):
            # With no mean at all, the mark goes on the axis.
            at, up = (mean[i], "data") if np.isfinite(mean[i]) else (0, "axes fraction")
            offset: Any = {"xytext": (5, 3), "textcoords": "offset points", "fontsize": "x-small"}
            ax.annotate(f"{n_failed[i]:,.0f} failed", (x[i], at), xycoords=("data", up), **offset)
    names = list(map(text, study.scenarios))
    slanted: Any = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 50 else {}
    ax.set_xticks(places, names, **slanted)
    ax.set_xlim(-0.5, len(places) - 0.5)
    return finish(ax, ylabel=f"{text(statistic)}, mean ± {width:g} s.e.")
