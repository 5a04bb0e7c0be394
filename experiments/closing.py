"""The slides' closing pictures: groups of unequal shape in noise, by trimmed 3-means and TCLUST."""

import jax
import numpy as np
from figures import shared_legend
from matplotlib.figure import Figure

import jaxgkm as gkm
from jaxgkm import plot

ROWS, NOISE, BOX = 900, 100, ((-20, -16), (22, 18))
GROUPS = gkm.Mixture(
    [
        gkm.Normal([-6, -3], cov=[[20, -14], [-14, 12]]),
        gkm.Normal([0, 4], cov=[[0.8, 0], [0, 0.8]]),
        gkm.Normal([8, 0], cov=[[3, 4], [4, 28]]),
    ],
    [0.4, 0.2, 0.4],
)
METHODS = {
    "trimmed 3-means": gkm.GeneralizedKMeans(3, alpha=0.1),
    "TCLUST, c = 50": gkm.TClust(3, alpha=0.1, restr_factor=50),
}


def sample(seed):
    """The noise belongs to no group."""
    clean = GROUPS.sample(jax.random.key(seed), ROWS)
    noise = np.random.default_rng(seed).uniform(*BOX, (NOISE, 2))
    return gkm.Sample(np.vstack([clean.x, noise]), groups=np.append(clean.groups, [-1] * NOISE))


def fits(data):
    """Each method's fit, and its test error."""
    results = {name: gkm.fit(method, data) for name, method in METHODS.items()}
    return {name: (fit, gkm.error_rate(fit, GROUPS)) for name, fit in results.items()}


def closing(seed):
    figure, data = Figure((13, 4.4), layout="constrained"), sample(seed)
    truth, *panels = figure.subplots(1, 3, sharex=True, sharey=True)
    plot.sample(data, truth).set(title="the groups, and 10% of noise (×)", aspect="equal")
    for axes, (name, (fit, error)) in zip(panels, fits(data).items(), strict=True):
        plot.fit(fit, data, axes).set(title=f"{name}: test error {error:.1%}", aspect="equal")
    shared_legend(figure, 7)
    return figure
