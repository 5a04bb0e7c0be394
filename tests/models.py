"""Models and methods that several test files share."""

import numpy as np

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


def spherical(p, prior=0.5, delta=3.0, family=gkm.Normal):
    """The slides' model (M)."""
    mean = delta / 2 * np.eye(p)[0]
    return gkm.Mixture([family(-mean), family(mean)], [prior, 1 - prior])
