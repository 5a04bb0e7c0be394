"""The paper's methods and models."""

import jaxgkm as gkm

METHODS = {
    "2-means": gkm.GeneralizedKMeans(2),
    "2-medoids": gkm.GeneralizedKMeans(2, gkm.penalties.Absolute()),
}


def normals(prior=0.5, delta=2.0, sigma=1.0):
    """π₁ N(−Δ/2, σ²) + (1 − π₁) N(Δ/2, σ²)."""
    components = [gkm.Normal(-delta / 2, sigma), gkm.Normal(delta / 2, sigma)]
    return gkm.Mixture(components, [prior, 1 - prior])
