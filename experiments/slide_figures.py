"""The slides' pictures: penalties, the mixture, the error rate, and influence functions."""

import numpy as np
from design import METHODS, normals, spherical
from figures import shared_legend
from matplotlib.figure import Figure

import jaxgkm as gkm
from jaxgkm import penalties, plot

ORDERS = {1: "IF(x; TER, F)", 2: "IF2(x; TER, F)"}


def error_on(F, method):
    return lambda G: gkm.error_rate(gkm.fit(method, G), F)


def penalty_functions():
    r, figure = np.linspace(0, 2.5, 251), Figure((5.5, 4), layout="constrained")
    axes = figure.subplots()
    named = {
        "r² (2-means)": penalties.Squared(),
        "r (2-medoids)": penalties.Absolute(),
        "Huber(1)": penalties.Huber(1.0),
        "Tukey(2)": penalties.Tukey(2.0),
    }
    for label, penalty in named.items():
        plot.curve(r, penalty(r), axes, label=label)
    axes.set(title="Penalties", xlabel="r", ylabel="Ω(r)", ylim=(0, 4))
    return figure


def mixture_and_error():
    F, x = normals(0.3, 3), np.linspace(-5, 5, 1001)
    fit = gkm.fit(METHODS["2-means"], F)
    cutoff = fit.centers.mean()
    parts = [weight * law.pdf(x) for weight, law in zip(F.weights, F.components, strict=True)]
    figure = Figure((10, 4), layout="constrained")
    mixture, error = figure.subplots(1, 2, sharey=True)
    for axes in mixture, error:
        for label, part in zip(["π₁f₁", "π₂f₂"], parts, strict=True):
            plot.curve(x, part, axes, label=label)
        axes.set_xlabel("x")
    mixture.plot(x, F.pdf(x), color="black", label="f")
    mixture.set(title="0.3 N(−1.5, 1) + 0.7 N(1.5, 1)", ylabel="density")
    error.fill_between(x, np.where(x > cutoff, *parts), color="0.75", label="misclassified")
    plot.fit(fit, ax=error).set_ylim(bottom=0)
    error.set_title(
        f"2-means errs on {gkm.error_rate(fit, F):.4f}, and Bayes on {gkm.bayes_error(F):.4f}"
    )
    mixture.legend(loc="upper left"), error.legend(loc="upper left")
    return figure


def influence_curves(title, order, models):
    x, figure = np.linspace(-5, 5, 1000), Figure((9.5, 4.4), layout="constrained")
    for axes, (name, method) in zip(figure.subplots(1, 2), METHODS.items(), strict=True):
        for label, F in models.items():
            plot.influence(error_on(F, method), F, x, order, ax=axes, label=label)
        axes.set(title=name, ylabel=ORDERS[order])
    shared_legend(figure, 4)
    figure.suptitle(title)
    return figure


def influence_surfaces(title, order, F):
    steps = np.linspace(-5, 5, 200)
    figure = Figure((10.5, 4.6), layout="constrained")
    for axes, (name, method) in zip(figure.subplots(1, 2), METHODS.items(), strict=True):
        plot.influence_surface(error_on(F, method), F, steps, order=order, ax=axes)
        plot.fit(gkm.fit(method, F), ax=axes, boundaries=False)
        axes.set(title=name, aspect="equal", xlim=(-5, 5), ylim=(-5, 5))
    shared_legend(figure, 2)
    figure.suptitle(f"{ORDERS[order]}. {title}")
    return figure


def bounded_influence():
    F, x = normals(0.3, 3), np.linspace(-8, 8, 1600)
    figure = Figure((9.5, 4.4), layout="constrained")
    for axes, (name, plain) in zip(
        figure.subplots(1, 2, sharey=True), METHODS.items(), strict=True
    ):
        for alpha in 0, 0.1:
            method = gkm.GeneralizedKMeans(2, plain.penalty, alpha)
            label = f"α = {alpha}" if alpha else "no trimming"
            plot.influence(error_on(F, method), F, x, ax=axes, label=label)
        axes.set(title=name, ylabel=ORDERS[1])
    shared_legend(figure, 2)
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
