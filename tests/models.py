"""Models and methods that several test files share."""

import numpy as np
from design import spherical as spherical

import jaxgkm as gkm

MEANS = gkm.GeneralizedKMeans(2)
MEDOIDS = gkm.GeneralizedKMeans(2, gkm.penalties.Absolute())


def normals(prior=0.5, delta=2.0, sigma=1.0, shift=0.0):
    components = [gkm.Normal(shift - delta / 2, sigma), gkm.Normal(shift + delta / 2, sigma)]
    return gkm.Mixture(components, [prior, 1 - prior])


def centers(method):
    return lambda G: gkm.fit(method, G).centers


def training_error(method):
    return lambda G: gkm.error_rate(gkm.fit(method, G), G)


def error_on(F, method):
    return lambda G: gkm.error_rate(gkm.fit(method, G), F)


def blobs(n, p, k, apart=4.0, seed=0):
    rng = np.random.default_rng(seed)
    return apart * rng.normal(size=(k, p))[rng.integers(k, size=n)] + rng.normal(size=(n, p))
