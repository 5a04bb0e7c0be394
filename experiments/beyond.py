"""What the slides leave as future work: the breakdown and the influence function of TCLUST."""

import numpy as np
from design import METHODS, normals
from figures import shared_legend
from matplotlib.figure import Figure

import jaxgkm as gkm
from jaxgkm import plot

FITS = METHODS | {
    "trimmed 2-means": gkm.GeneralizedKMeans(2, alpha=0.1),
    "TCLUST": gkm.TClust(2, alpha=0.1),
}


def breakdown():
    F, figure = normals(delta=5), Figure((10, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey="row")
    x, eps = np.geomspace(5, 500, 60), np.linspace(0, 0.16, 60)
    print("Breakdown at Δ = 5, α = 0.1")
    for name, method in FITS.items():
        far, heavy = (
            gkm.breakdown.least_distance(method, F, 0.02),
            gkm.breakdown.least_eps(method, F, 40.0),
        )
        print(f"  {name:16s} ε = 0.02: |x| = {far:<8.4g} x = 40: ε = {heavy:.4g}")
        paths = (x, 0.02, far), (40.0, eps, heavy)
        for column, (*contamination, jump) in zip(panels.T, paths, strict=True):
            for axes, draw in zip(column, (plot.breakdown, plot.error_rates), strict=True):
                draw(method, F, *contamination, ax=axes, jumps=[jump], label=name).label_outer()
    panels[0, 0].set(title="ε = 0.02", xscale="log")
    panels[0, 0].set_yscale("symlog", linthresh=0.1)
    panels[0, 0].set_ylim(bottom=0)
    panels[0, 1].set(title="x = 40")
    shared_legend(figure, 5)
    figure.suptitle("Breakdown at Δ = 5, with α = 0.1")
    return figure


def tclust_influence():
    F, x = (
        gkm.Mixture([gkm.Normal(-2, 0.6), gkm.Normal(2, 1.3)], [0.4, 0.6]),
        np.linspace(-5, 6, 1101),
    )
    figure = Figure((11, 6.5), layout="constrained")
    for row, c in zip(figure.subplots(2, 3, sharex=True, sharey="col"), (50, 2), strict=True):
        method = gkm.TClust(2, 0.05, c)
        fit = gkm.fit(method, F)
        curve = gkm.influence(lambda G, method=method: gkm.fit(method, G), F, x)
        half_widths = fit.radius * np.sqrt(fit.covariances.ravel())
        jumps = np.sort((fit.centers + np.outer(half_widths, [-1, 1])).ravel())
        values = {
            "centres": curve.centers,
            "variances": curve.covariances,
            "weights": curve.weights,
        }
        for axes, (name, value) in zip(row, values.items(), strict=True):
            for j, own in enumerate(value.reshape(len(x), 2).T):
                plot.curve(x, own, axes, jumps=jumps, label=f"cluster {j}")
            state = "active" if fit.restricted else "slack"
            axes.set(title=f"{name}; c = {c}, {state}", xlabel="x")
        row[0].set(ylabel="IF(x)")
    shared_legend(figure, 2)
    figure.suptitle(
        "The influence function of TCLUST at 0.4 N(−2, 0.6²) + 0.6 N(2, 1.3²), α = 0.05"
    )
    return figure
