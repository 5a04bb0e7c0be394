"""The slides' opening pictures: clusterings of a sample in the plane, clean and contaminated."""

import jax
import numpy as np
from design import METHODS, spherical
from figures import STYLES
from matplotlib.figure import Figure

import jaxgkm as gkm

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


def draw(axes, x, fit):
    for j, marker in enumerate("o^"):
        style = {"color": STYLES[j]["color"], "marker": marker, "s": 12}
        axes.scatter(*x[fit.labels == j].T, label=f"cluster {j}", **style)
    axes.scatter(*x[fit.labels < 0].T, color="0.4", marker="x", s=16, label="trimmed")
    axes.scatter(
        *fit.centers.T, color="black", edgecolor="white", marker="P", s=80, label="centres"
    )
    middle, (dx, dy) = fit.centers.mean(axis=0), fit.centers[1] - fit.centers[0]
    axes.axline(middle, middle + np.array([-dy, dx]), color="black", lw=0.8, label="boundary")


def opening(seed):
    figure = Figure((11, 7.6), layout="constrained")
    grid = figure.subplots(2, len(PANELS), sharex=True, sharey=True)
    for row, kind, x in zip(grid, ("clean", f"{OUTLIERS} outliers"), samples(seed), strict=True):
        for axes, name, fit in zip(row, PANELS, fits(x), strict=True):
            draw(axes, x, fit)
            axes.set(title=f"{name}, {kind}", aspect="equal", xlim=(-7, 15), ylim=(-5, 17))
    figure.supylabel("x₂"), grid[1, 1].set_xlabel("x₁")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure
