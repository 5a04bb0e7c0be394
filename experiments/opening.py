"""The slides' opening pictures: clusterings of a sample in the plane, clean and contaminated."""

import jax
import numpy as np
from design import METHODS, spherical
from figures import shared_legend
from matplotlib.figure import Figure

import jaxgkm as gkm
from jaxgkm import plot

ROWS, OUTLIERS, PLACE = 200, 6, (12.0, 14.0)
PANELS = METHODS | {"5% trimmed 2-means": gkm.GeneralizedKMeans(2, alpha=0.05)}


def samples(seed):
    """One sample, and the same with some rows replaced by outliers."""
    first, second = jax.random.split(jax.random.key(seed))
    clean = spherical(2, delta=4.0).sample(first, ROWS).x
    outliers = gkm.Normal(PLACE, 0.7).sample(second, OUTLIERS).x
    return clean, np.concatenate([outliers, clean[OUTLIERS:]])


def fits(x):
    return [gkm.fit(method, x) for method in PANELS.values()]


def opening(seed):
    figure = Figure((11, 7.6), layout="constrained")
    grid = figure.subplots(2, len(PANELS), sharex=True, sharey=True)
    for row, kind, x in zip(grid, ("clean", f"{OUTLIERS} outliers"), samples(seed), strict=True):
        for axes, name, fit in zip(row, PANELS, fits(x), strict=True):
            axes.set(title=f"{name}, {kind}", aspect="equal", xlim=(-7, 15), ylim=(-5, 17))
            plot.fit(fit, x, axes).label_outer()
    shared_legend(figure, 6)
    return figure
