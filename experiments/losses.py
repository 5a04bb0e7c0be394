"""The slides' asymptotic losses and efficiencies, and simulated losses beside the formula."""

from functools import partial

import jax
import numpy as np
from design import METHODS, spherical
from figures import shared_legend
from matplotlib.figure import Figure

import jaxgkm as gkm
from jaxgkm import plot

SUPERVISED = {
    "Fisher, priors known": gkm.FisherLDA([0.5, 0.5]),
    "Fisher, priors estimated": gkm.FisherLDA(),
    "logistic": gkm.Logistic(),
}
SIMULATED = METHODS | SUPERVISED
DELTAS, DIMENSIONS = np.linspace(0.5, 6, 50), (1, 2, 5, 10)
SIZES = 200, 500, 2000


def over_delta(title, panels, dimensions, scale="log"):
    """`panels` maps a name to a function that draws a curve over models."""
    figure = Figure((1 + 3.6 * len(panels), 4), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, draw) in zip(row, panels.items(), strict=True):
        for p in dimensions:
            draw(partial(spherical, p, 0.5), DELTAS, axes, label=f"p = {p}")
        axes.set(title=name, xlabel="Δ", yscale=scale)
        axes.label_outer()
    shared_legend(figure, 4)
    figure.suptitle(title)
    return figure


def asymptotic_loss(dimensions):
    panels = {name: partial(plot.asymptotic_loss, method) for name, method in METHODS.items()}
    return over_delta("The asymptotic loss", panels, dimensions)


def efficiencies(methods, dimensions, scale):
    panels = {name: partial(plot.efficiency, m, METHODS["2-means"]) for name, m in methods.items()}
    return over_delta("Efficiency against 2-means", panels, dimensions, scale)


def simulated(method, F, n, replicates, seed):
    """The mean of n times the excess of the test error, and its standard error."""
    key, scenarios = jax.random.key(seed), {"clean": gkm.Scenario(F)}
    study = gkm.simulate({"own": method}, scenarios, n, replicates, key, progress=False)
    estimate = study["clean", "own", "test_error"]
    return n * (estimate.mean - gkm.bayes_error(F)), n * estimate.se


def simulated_losses(replicates, seed, sizes, p=3):
    F, figure = spherical(p), Figure((14, 3.5), layout="constrained")
    row = figure.subplots(1, len(SIMULATED), sharey=True)
    print(f"n × excess error at p = {p}, Δ = 3, n = {sizes[-1]}")
    for axes, (name, method) in zip(row, SIMULATED.items(), strict=True):
        means, errors = np.transpose([simulated(method, F, n, replicates, seed) for n in sizes])
        loss = gkm.asymptotic_loss(method, F)
        print(f"  {name:26s} {means[-1]:.4f} ± {errors[-1]:.4f}   formula {loss:.4f}")
        plot.estimates(sizes, means, errors, axes, label="simulated ± 2 s.e.")
        plot.curve(sizes, [loss] * len(sizes), axes, label="A-Loss")
        axes.set(title=name, xlabel="n", xscale="log")
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
    row[0].set(ylabel="n × excess error")
    shared_legend(figure, 2)
    return figure
