"""Figures 1 to 5 of the paper, and the one on σ that it describes but leaves out."""

import numpy as np
from design import METHODS, normals
from matplotlib.figure import Figure

import jaxgkm as gkm
from jaxgkm import plot


def shared_legend(figure, columns):
    """One legend under the figure, in place of each panel's."""
    panels = [axes for axes in figure.axes if axes.get_legend()]
    figure.legend(
        *panels[-1].get_legend_handles_labels(), loc="outside lower center", ncols=columns
    )
    for axes in panels:
        axes.get_legend().remove()


def error_rates(title, x, eps, jumps=()):
    """Both error rates of both methods at the optimal model, along a path of contaminations."""
    figure = Figure((9, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey="col")
    for row, (name, method) in zip(panels, METHODS.items(), strict=True):
        for axes, rate in zip(row, ("test", "training"), strict=True):
            options = {"rate": rate, "jumps": jumps, "label": "contaminated"}
            plot.error_rates(method, normals(), x, eps, 0, axes, **options).set_title(name)
    shared_legend(figure, 2)
    figure.suptitle(title)
    return figure


def influence_curves(title, curves):
    """The influence function of the training error, for each named (model, group of x)."""
    x = np.linspace(-5, 5, 1000)
    figure = Figure((9.5, 4.4), layout="constrained")
    for axes, (name, method) in zip(figure.subplots(1, 2), METHODS.items(), strict=True):

        def training_error(G, method=method):
            return gkm.error_rate(gkm.fit(method, G), G)

        for label, (F, group) in curves.items():
            plot.influence(training_error, F, x, group=group, ax=axes, label=label)
        axes.set(title=name, ylabel="IF(x; ER, F)")
    shared_legend(figure, 4)
    figure.suptitle(title)
    return figure


FIGURES = {
    "figure1": lambda: error_rates(
        "Figure 1: 0.5 N(−1, 1) + 0.5 N(1, 1) with mass ε at x = −0.5, in the left group",
        x=-0.5,
        eps=np.linspace(0, 0.5, 101),
    ),
    "figure2": lambda: error_rates(
        "Figure 2: 0.5 N(−1, 1) + 0.5 N(1, 1) with mass 0.1 at x, in the left group",
        x=np.linspace(-4, 4, 320),
        eps=0.1,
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
