"""The slides' pictures: penalties, the mixture, the error rate, and influence functions."""

import numpy as np
from design import METHODS, normals, spherical
from figures import STYLES, plot_in_pieces
from matplotlib.figure import Figure

import jaxgkm as gkm
from jaxgkm import penalties

ORDERS = {1: "IF(x; TER, F)", 2: "IF2(x; TER, F)"}


def error_on(F, method):
    return lambda G: gkm.error_rate(gkm.fit(method, G), F)


def jumps(method, F):
    """Where an influence curve on the line is not continuous."""
    fit = gkm.fit(method, F)
    left, right = fit.centers[:, 0]
    points = [(left + right) / 2, *[left, right] * bool(method.penalty.is_sharp)]
    if method.trims:
        points += [center + side * fit.radius for center in (left, right) for side in (-1, 1)]
    return np.sort(points)


def penalty_functions():
    r, figure = np.linspace(0, 2.5, 251), Figure((5.5, 4), layout="constrained")
    axes = figure.subplots()
    named = {
        "r² (2-means)": penalties.Squared(),
        "r (2-medoids)": penalties.Absolute(),
        "Huber(1)": penalties.Huber(1.0),
        "Tukey(2)": penalties.Tukey(2.0),
    }
    for style, (label, penalty) in zip(STYLES, named.items(), strict=True):
        axes.plot(r, penalty(r), label=label, **style)
    axes.set(title="Penalties", xlabel="r", ylabel="Ω(r)", ylim=(0, 4))
    axes.legend()
    return figure


def mixture_and_error():
    F, x = normals(0.3, 3), np.linspace(-5, 5, 1001)
    fit = gkm.fit(METHODS["2-means"], F)
    cutoff = fit.centers.mean()
    parts = [weight * law.pdf(x) for weight, law in zip(F.weights, F.components, strict=True)]
    figure = Figure((10, 4), layout="constrained")
    mixture, error = figure.subplots(1, 2, sharey=True)
    for axes in mixture, error:
        for style, label, part in zip(STYLES, ["π₁f₁", "π₂f₂"], parts, strict=False):
            axes.plot(x, part, label=label, **style)
        axes.set_xlabel("x")
    mixture.plot(x, F.pdf(x), color="black", label="f")
    mixture.set(title="0.3 N(−1.5, 1) + 0.7 N(1.5, 1)", ylabel="density")
    error.fill_between(x, np.where(x > cutoff, *parts), color="0.75", label="misclassified")
    error.axvline(cutoff, color="black", linewidth=1, label="cut-off")
    error.plot(fit.centers, [0, 0], "k^", label="centres")
    error.set_title(
        f"2-means errs on {gkm.error_rate(fit, F):.4f}, and Bayes on {gkm.bayes_error(F):.4f}"
    )
    mixture.legend(loc="upper left"), error.legend(loc="upper left")
    return figure


def influence_curves(title, order, models):
    x, figure = np.linspace(-5, 5, 1000), Figure((9.5, 4.4), layout="constrained")
    for axes, (name, method) in zip(figure.subplots(1, 2), METHODS.items(), strict=True):
        for style, (label, F) in zip(STYLES, models.items(), strict=False):
            curve = gkm.influence(error_on(F, method), F, x, order)
            plot_in_pieces(axes, x, curve, jumps(method, F), label=label, **style)
        axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
        axes.set(title=name, xlabel="x", ylabel=ORDERS[order])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(title)
    return figure


def influence_surfaces(title, order, F):
    steps = np.linspace(-5, 5, 200)
    x = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    figure = Figure((10.5, 4.6), layout="constrained")
    for axes, (name, method) in zip(figure.subplots(1, 2), METHODS.items(), strict=True):
        surface = gkm.influence(error_on(F, method), F, x, order).reshape(len(steps), -1)
        top = abs(surface).max()
        colours = {"cmap": "RdBu_r", "vmin": -top} if order == 1 else {"cmap": "viridis", "vmin": 0}
        mesh = axes.pcolormesh(steps, steps, surface, vmax=top, **colours)
        axes.plot(*gkm.fit(method, F).centers.T, "^", color="black", markeredgecolor="white")
        axes.set(title=name, xlabel="x₁", ylabel="x₂", aspect="equal")
        figure.colorbar(mesh, label=ORDERS[order])
    figure.suptitle(f"{title}; triangles are the centres")
    return figure


def bounded_influence():
    F, x = normals(0.3, 3), np.linspace(-8, 8, 1600)
    figure = Figure((9.5, 4.4), layout="constrained")
    for axes, (name, plain) in zip(
        figure.subplots(1, 2, sharey=True), METHODS.items(), strict=True
    ):
        for style, alpha in zip(STYLES, (0, 0.1), strict=False):
            method = gkm.GeneralizedKMeans(2, plain.penalty, alpha)
            curve = gkm.influence(error_on(F, method), F, x)
            label = f"α = {alpha}" if alpha else "no trimming"
            plot_in_pieces(axes, x, curve, jumps(method, F), label=label, **style)
        axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
        axes.set(title=name, xlabel="x", ylabel=ORDERS[1])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(
        "0.3 N(−1.5, 1) + 0.7 N(1.5, 1): only untrimmed 2-means has unbounded influence"
    )
    return figure


FIGURES = {
    "penalties": penalty_functions,
    "mixture_and_error": mixture_and_error,
    "first_order_curves": lambda: influence_curves(
        "First order under (M), with Δ = 3",
        1,
        {f"π₁ = {prior}": normals(prior, 3) for prior in (0.2, 0.3, 0.4, 0.5)},
    ),
    "second_order_curves": lambda: influence_curves(
        "Second order under F₀", 2, {f"Δ = {delta}": normals(0.5, delta) for delta in (1, 2, 3, 4)}
    ),
    "first_order_surfaces": lambda: influence_surfaces(
        "First order under (M), with π₁ = 0.3 and Δ = 3", 1, spherical(2, 0.3, 3)
    ),
    "second_order_surfaces": lambda: influence_surfaces(
        "Second order under F₀, with Δ = 3", 2, spherical(2, 0.5, 3)
    ),
    "bounded_influence": bounded_influence,
}
