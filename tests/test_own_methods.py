"""Methods and functionals that users write."""

import jax.numpy as jnp
import numpy as np
import pytest
from models import MEDOIDS, centers, normals, spherical
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgkm as gkm

X = np.array([-2.5, -0.4, 0.9, 3.0])


class Medians(gkm.MEstimator):
    def loss(self, theta, x):
        return jnp.linalg.norm(x[None] - theta["centers"], axis=1).min()

    def boundaries(self, theta):
        return gkm.Cells(theta["centers"])


class ProposalTwo(gkm.MEstimator):
    """Huber's joint equations for location and scale, which minimise nothing here."""

    def initial(self, centers, scale):
        return {"centers": centers, "scale": scale}

    def score(self, theta, x):
        psi = jnp.clip((x[None] - theta["centers"]) / theta["scale"], -1.5, 1.5)
        return {"centers": psi, "scale": (psi**2).sum() - 0.75}

    def boundaries(self, theta):
        return gkm.Cells(theta["centers"], rings=[1.5 * theta["scale"]])


@pytest.mark.parametrize(("p", "alpha"), [(1, 0.1), (2, 0.0)])
def test_a_loss_alone_gives_the_built_in_result(p, alpha):
    F, x = spherical(p, 0.3), np.column_stack([X, X[::-1]])[:, :p]
    own, built_in = Medians(2, alpha=alpha), gkm.GeneralizedKMeans(2, MEDOIDS.penalty, alpha)
    assert_allclose(gkm.fit(own, F).objective, gkm.fit(built_in, F).objective, 1e-9)
    both = [gkm.influence(centers(method), F, x, 2) for method in (own, built_in)]
    assert_allclose(*both, 0, 1e-6)


def test_an_estimating_equation_with_a_scale():
    F, method = gkm.Normal(2, 3), ProposalTwo(1)

    def clipped_square(s):
        return stats.chi2.cdf((1.5 * s) ** 2, 3) / s**2 + 4.5 * stats.norm.sf(1.5 * s)

    s = optimize.brentq(lambda s: clipped_square(s) - 0.75, 0.5, 2, xtol=1e-14)
    fit = gkm.fit(method, F)
    assert_allclose([fit.centers.item(), fit.parameters["scale"]], [2, 3 * s], 1e-10)
    assert fit.objective is None

    def formula(x):
        return np.clip(x - 2, -4.5 * s, 4.5 * s) / (1 - 2 * stats.norm.sf(1.5 * s))

    assert gkm.check_influence(centers(method), formula, F, 2 + 3 * X)


def test_a_boundary_that_is_left_out_is_reported():
    class Careless(ProposalTwo):
        def boundaries(self, theta):
            return gkm.Cells(theta["centers"])

    with pytest.raises(ValueError, match="boundaries"):
        gkm.fit(Careless(1), normals(0.3))


def test_textbook_influence_functions():
    F, law = gkm.Normal(1, 2), stats.norm(1, 2)

    def functionals(G):
        mean, (low, high) = G.expect(lambda x: x), G.quantile([0.1, 0.9])
        trimmed = G.expect(lambda x: x * (x > low) * (x <= high), breaks=[low, high]) / 0.8
        return mean, G.expect(lambda x: (x - mean) ** 2), G.quantile(0.3), trimmed

    mean, variance, quantile, trimmed = gkm.influence(functionals, F, 2 * X)
    assert_allclose(mean, 2 * X - 1, atol=1e-10)
    assert_allclose(variance, (2 * X - 1) ** 2 - 4, atol=1e-10)
    assert_allclose(quantile, (0.3 - (law.ppf(0.3) >= 2 * X)) / law.pdf(law.ppf(0.3)), atol=1e-10)
    assert_allclose(trimmed, (np.clip(2 * X, *law.ppf([0.1, 0.9])) - 1) / 0.8, atol=1e-10)


def test_data_is_refused():
    with pytest.raises(NotImplementedError, match="Medians can only be fitted to a distribution"):
        gkm.fit(Medians(2), [1.0, 2.0, 3.0])
