"""The methods and models of the paper and the slides."""

import numpy as np

import jaxgkm as gkm

METHODS = {
    "2-means": gkm.GeneralizedKMeans(2),
    "2-medoids": gkm.GeneralizedKMeans(2, gkm.penalties.Absolute()),
}


def normals(prior=0.5, delta=2.0, sigma=1.0):
    """π₁ N(−Δ/2, σ²) + (1 − π₁) N(Δ/2, σ²)."""
    components = [gkm.Normal(-delta / 2, sigma), gkm.Normal(delta / 2, sigma)]
    return gkm.Mixture(components, [prior, 1 - prior])


def spherical(p, prior=0.5, delta=3.0, family=gkm.Normal):
    """The slides' model (M), with its means at ±Δ/2 on the first axis. F₀ has equal priors."""
    mean = delta / 2 * np.eye(p)[0]
    return gkm.Mixture([family(-mean), family(mean)], [prior, 1 - prior])
