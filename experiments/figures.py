"""Figures 1 to 5 of the paper, and the one on σ that it describes but leaves out."""

import numpy as np
from design import METHODS, normals
from matplotlib.figure import Figure

import jaxgkm as gkm

# Okabe and Ito's colours, which colour-blind readers can tell apart.
STYLES = [
    {"color": "#0072B2", "linestyle": "-"},
    {"color": "#D55E00", "linestyle": "--"},
    {"color": "#009E73", "linestyle": "-."},
    {"color": "#CC79A7", "linestyle": ":"},
]


def plot_in_pieces(axes, x, y, jumps, **style):
    """Plot a curve without joining it across its jumps."""
    gaps = np.searchsorted(x, jumps)
    axes.plot(np.insert(x, gaps, np.nan), np.insert(y, gaps, np.nan), **style)


def error_rates(title, label, grid, contaminated, jumps=()):
    """Both error rates of both methods at the optimal model, along a path of contaminations."""
    F = normals()
    figure = Figure((9, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey="col")
    for row, (name, method) in zip(panels, METHODS.items(), strict=True):
        laws = [contaminated(F, value) for value in grid]
        fits = [gkm.fit(method, G) for G in laws]
        rates = {
            "test error (TER)": [gkm.error_rate(fit, F) for fit in fits],
            "training error (ER)": list(map(gkm.error_rate, fits, laws)),
        }
        for axes, (rate, values) in zip(row, rates.items(), strict=True):
            axes.axhline(gkm.bayes_error(F), label="optimal", **STYLES[0])
            plot_in_pieces(axes, grid, values, jumps, label="contaminated", **STYLES[1])
            axes.set(title=name, ylabel=rate)
    for axes in panels[1]:
        axes.set_xlabel(label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title)
    return figure


def influence_curves(title, curves):
    """The influence function of the training error, for each named (model, group of x)."""
    x = np.linspace(-5, 5, 1000)
    figure = Figure((9.5, 4.4), layout="constrained")
    for axes, (name, method) in zip(figure.subplots(1, 2), METHODS.items(), strict=True):

        def training_error(G, method=method):
            return gkm.error_rate(gkm.fit(method, G), G)

        for style, (label, (F, group)) in zip(STYLES, curves.items(), strict=False):
            left, right = gkm.fit(method, F).centers[:, 0]
            cutoff = (left + right) / 2
            jumps = [left, cutoff, right] if method.penalty.is_sharp else [cutoff]
            curve = gkm.influence(training_error, F, x, group=group)
            plot_in_pieces(axes, x, curve, jumps, label=label, **style)
        axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
        axes.set(title=name, xlabel="x", ylabel="IF(x; ER, F)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(title)
    return figure


FIGURES = {
    "figure1": lambda: error_rates(
        "Figure 1: 0.5 N(−1, 1) + 0.5 N(1, 1) with mass ε at x = −0.5, in the left group",
        "ε",
        np.linspace(0, 0.5, 101),
        lambda F, eps: gkm.contaminate(F, -0.5, eps, group=0),
    ),
    "figure2": lambda: error_rates(
        "Figure 2: 0.5 N(−1, 1) + 0.5 N(1, 1) with mass 0.1 at x, in the left group",
        "x",
        np.linspace(-4, 4, 320),
        lambda F, x: gkm.contaminate(F, x, 0.1, group=0),
        jumps=[0.0],
    ),
    "figure3": lambda: influence_curves(
        "Figure 3: 0.2 N(−1.5, 1) + 0.8 N(1.5, 1)",
        {"x in the left group": (normals(0.2, 3), 0), "x in the right group": (normals(0.2, 3), 1)},
    ),
    "figure4": lambda: influence_curves(
        "Figure 4: π₁ N(−1.5, 1) + (1 − π₁) N(1.5, 1), with x in the left group",
        {f"π₁ = {prior}": (normals(prior, 3), 0) for prior in (0.2, 0.4, 0.6, 0.8)},
    ),
    "figure5": lambda: influence_curves(
        "Figure 5: 0.4 N(−Δ/2, 1) + 0.6 N(Δ/2, 1), with x in the left group",
        {f"Δ = {delta}": (normals(0.4, delta), 0) for delta in (1, 2, 3, 4)},
    ),
    "figure_sigma": lambda: influence_curves(
        "The dispersion: 0.4 N(−1.5, σ²) + 0.6 N(1.5, σ²), with x in the left group",
        {f"σ = {sigma}": (normals(0.4, 3, sigma), 0) for sigma in (0.5, 1, 1.5, 2)},
    ),
}
