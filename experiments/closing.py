"""The slides' closing pictures: groups of unequal shape in noise, by trimmed 3-means and TCLUST."""

import jax
import numpy as np
from figures import STYLES
from matplotlib.figure import Figure

import jaxgkm as gkm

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


def draw(axes, x, labels, title):
    for j, marker in enumerate("o^s"):
        axes.scatter(*x[labels == j].T, color=STYLES[j]["color"], marker=marker, s=8)
    axes.scatter(*x[labels < 0].T, color="0.4", marker="x", s=12, linewidths=0.8)
    axes.set(title=title, aspect="equal", xlabel="x₁")


def outline(axes, fit):
    """Where each cluster starts to trim."""
    angles = np.linspace(0, 2 * np.pi, 200)
    roots = np.linalg.cholesky(getattr(fit, "covariances", [np.eye(2)] * 3))
    for center, root, radius in zip(fit.centers, roots, fit.radius * np.ones(3), strict=True):
        edge = center[:, None] + radius * root @ [np.cos(angles), np.sin(angles)]
        axes.plot(*edge, color="black", lw=0.8)


def closing(seed):
    figure, data = Figure((13, 4.2), layout="constrained"), sample(seed)
    truth, *panels = figure.subplots(1, 3, sharex=True, sharey=True)
    draw(truth, data.x, data.groups, "the groups, and 10% of noise (×)")
    for axes, (name, (fit, error)) in zip(panels, fits(data).items(), strict=True):
        draw(axes, data.x, fit.labels, f"{name}: test error {error:.1%}")
        outline(axes, fit)
    truth.set_ylabel("x₂")
    return figure
