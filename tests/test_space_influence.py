"""Influence in two dimensions or more, where there is no reference value."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import space_oracle
from models import MEANS, MEDOIDS, centers, error_on, spherical, training_error
from numpy.testing import assert_allclose
from scipy import linalg, stats
from space_oracle import Oracle

import jaxgkm as gkm
from jaxgkm import analytic, penalties

TRIANGLE = 1.8 * np.array([[-(3**0.5) / 2, -0.5], [0, 1], [3**0.5 / 2, -0.5]])
SCALENE = np.array([[-1.6, -0.4, 0.3], [0.4, 1.9, -0.2], [1.5, -0.9, 0.5]])
SKEWED = np.array([[1.0, 0.2, 0.1], [0.2, 0.8, -0.2], [0.1, -0.2, 0.7]])
X = np.array([-2.1, 0.6, 0.7])


def normal_case(weights, means, covs, method, slope, **options):
    parts = [gkm.Normal(mean, cov=cov) for mean, cov in zip(means, covs, strict=True)]
    density = space_oracle.normals(weights, means, covs)
    oracle = Oracle(density, slope, method.k, len(means[0]), method.alpha, **options)
    return gkm.Mixture(parts, weights), method, oracle


def laplace_case():
    means, weights = np.array([[-1.4, 0.2], [1.3, -0.5]]), [0.4, 0.6]
    parts = [gkm.Spherical(lambda q: jnp.exp(-jnp.sqrt(q)), mean, 0.5) for mean in means]

    def density(y):
        distances = np.linalg.norm(y[..., None, :] - means, axis=-1)
        return np.exp(-2 * distances) @ weights * 2 / np.pi

    oracle = Oracle(density, np.ones_like, 2, 2, reach=18, nodes=(64, 48), knots=means)
    return gkm.Mixture(parts, weights), MEDOIDS, oracle


def tukey_slope(r):
    return r * (1 - np.minimum(r / 2.5, 1) ** 2) ** 2


I2 = np.eye(2)
CASES = {
    "k = 3, symmetric": lambda: normal_case(
        np.ones(3) / 3, TRIANGLE, [I2] * 3, gkm.GeneralizedKMeans(3), lambda r: r, nodes=(48, 64)
    ),
    "k = 3, trimmed": lambda: normal_case(
        [0.4, 0.3, 0.3],
        SCALENE[:, :2],
        [SKEWED[:2, :2], I2, I2],
        gkm.GeneralizedKMeans(3, alpha=0.05),
        lambda r: r,
    ),
    "bounded": lambda: normal_case(
        [0.6, 0.4],
        SCALENE[:2, :2],
        [SKEWED[:2, :2], 0.5 * I2],
        gkm.GeneralizedKMeans(2, penalties.Tukey(2.5)),
        tukey_slope,
        reach=2.5,
    ),
    "generator": laplace_case,
    "p = 3, trimmed": lambda: normal_case(
        [0.6, 0.4],
        SCALENE[:2],
        [SKEWED, np.eye(3)],
        gkm.GeneralizedKMeans(2, penalties.Absolute(), 0.1),
        np.ones_like,
        nodes=(44, 24),
    ),
    "p = 3, k = 3, trimmed": lambda: normal_case(
        [0.4, 0.3, 0.3],
        SCALENE,
        [SKEWED, np.eye(3), np.eye(3)],
        gkm.GeneralizedKMeans(3, alpha=0.05),
        lambda r: r,
        nodes=(24, 24),
    ),
}


def parameters(method):
    def functional(G):
        fit = gkm.fit(method, G)
        return jnp.append(fit.centers, fit.radius) if method.trims else fit.centers.ravel()

    return functional


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.optimized] * ("p = 3, k = 3" in c)) for c in CASES]
)
def test_both_orders_against_finite_differences(case):
    F, method, oracle = CASES[case]()
    fit, x = gkm.fit(method, F), X[: F.dimension]
    found = np.append(fit.centers, [fit.radius] * method.trims)
    root, first, second = oracle.derivatives(found, x)
    assert_allclose(found, root, atol=1e-7)
    assert_allclose(gkm.influence(parameters(method), F, x), first, 0, 1e-6)
    assert_allclose(gkm.influence(parameters(method), F, x, 2), second, 0, 1e-5)


def test_the_first_order_averages_to_zero():
    F, method, _ = CASES["k = 3, trimmed"]()
    fit = gkm.fit(method, F)
    total = 0
    for j, center in enumerate(fit.centers):
        # Within a cell's ball the curve is linear in x, so its mean is its value at the mean of x.
        def moments(x, center=center, j=j):
            own = (fit.predict(x) == j) & (jnp.linalg.norm(x - center) <= fit.radius)
            return own * jnp.append(x, 1)

        *moment, mass = F.expect(moments, gkm.Cells(fit.centers, [fit.radius]))
        total += mass * gkm.influence(parameters(method), F, np.array(moment) / mass)
    trimmed = gkm.influence(parameters(method), F, [[30.0, 0.0], [-9.0, 1e6]])
    assert_allclose(trimmed[0], trimmed[1], atol=1e-12)
    assert_allclose(total + method.alpha * trimmed[0], 0, atol=1e-7)


def test_rotating_and_shifting_the_model():
    F, method, _ = CASES["k = 3, trimmed"]()
    Q, shift = stats.ortho_group.rvs(2, random_state=1), np.array([1e6, -3e5])
    moved = gkm.Mixture(
        [gkm.Normal(Q @ C.loc + shift, cov=Q @ C.cov @ Q.T) for C in F.components], F.weights
    )
    expected = gkm.fit(method, F).centers @ Q.T + shift
    order = np.argsort(expected[:, 0])
    assert_allclose(gkm.fit(method, moved).centers, expected[order], 0, 1e-8)
    for degree in 1, 2:
        before = gkm.influence(parameters(method), F, X[:2], degree)[:-1].reshape(3, 2)
        after = gkm.influence(parameters(method), moved, Q @ X[:2] + shift, degree)[:-1]
        assert_allclose(after.reshape(3, 2), (before @ Q.T)[order], 0, 1e-6)


@pytest.mark.parametrize("width", [1e-2, 1e-5])
def test_a_narrow_far_component_acts_as_an_atom(width):
    """Under r², only the mean of a component that lies within one cell matters."""
    far, bulk = np.array([-9.0, 7.0]), spherical(2, 0.4, 5.0)
    narrow = gkm.contaminate(bulk, gkm.Normal(far, width), 0.01)
    atom = gkm.contaminate(bulk, far, 0.01)
    assert_allclose(gkm.fit(MEANS, narrow).centers, gkm.fit(MEANS, atom).centers, atol=1e-9)
    both = [gkm.influence(centers(MEANS), F, X[:2], 2) for F in (narrow, atom)]
    assert_allclose(*both, 0, 1e-6)


@pytest.mark.parametrize(("k", "p"), [(2, 50), pytest.param(3, 6, marks=pytest.mark.optimized)])
def test_further_normal_coordinates_leave_k_means_as_it_is(k, p):
    def everything(p):
        means = np.pad(SCALENE[:k, :2], [(0, 0), (0, p - 2)]) @ frame(p)
        F = gkm.Mixture([gkm.Normal(mean) for mean in means])

        def functional(G):
            fit = gkm.fit(gkm.GeneralizedKMeans(k), G)
            return fit.centers @ frame(p)[:3].T, fit.objective, gkm.error_rate(fit, F)

        return gkm.influence(functional, F, X @ frame(p)[:3], 2)

    def frame(p):
        return (
            np.eye(p)
            if p == 3
            else linalg.block_diag(1, stats.ortho_group.rvs(p - 1, random_state=0))
        )

    for low, high in zip(everything(3), everything(p), strict=True):
        assert_allclose(high, low, 1e-6, 1e-6)


@pytest.mark.parametrize("p", [2, 5])
def test_the_formulas_in_space(p):
    x = np.random.default_rng(0).normal(size=(4, p))
    family = lambda loc: gkm.StudentT(4, loc, 0.8)  # noqa: E731
    method = gkm.GeneralizedKMeans(2, penalties.Huber(1.8))
    F = spherical(p, 0.3, family=family)
    formula = analytic.center_influence(method, F, x)
    assert_allclose(gkm.influence(centers(method), F, x), formula, 0, 1e-7)
    formula = analytic.training_error_influence(method, F, x, 1)
    assert_allclose(gkm.influence(training_error(method), F, x, group=1), formula, 0, 1e-7)
    with pytest.raises(ValueError, match="optimal"):
        analytic.test_error_influence(method, F, x, 2)
    F = spherical(p, family=family)
    formula = analytic.test_error_influence(method, F, x, 2)
    assert_allclose(gkm.influence(error_on(F, method), F, x, 2), formula, 0, 1e-6)


def test_m_for_three_cells():
    F, _, _ = CASES["k = 3, trimmed"]()
    method = gkm.GeneralizedKMeans(3)
    formula = analytic.center_influence(method, F, X[:2])
    assert_allclose(gkm.influence(centers(method), F, X[:2]), formula, 0, 1e-7)


def test_the_checker_rejects_the_slides_formula_at_unequal_priors():
    F, x = spherical(2, 0.2), np.array([[-3.0, 0.5], [1.0, -1.0]])

    def slides(x):
        slide = analytic.center_influence(MEANS, F, x)[:, :, 0].sum(axis=1)
        return (0.8 - 0.2) / 2 * stats.norm.pdf(0, 1.5) * slide

    def corrected(x):
        return analytic.test_error_influence(MEANS, F, x)

    assert_allclose([slides(x)[0], corrected(x)[0]], [-0.6246, -1.0746], atol=1e-4)
    report = gkm.check_influence(error_on(F, MEANS), slides, F, x)
    assert not report.autodiff.passed
    assert not report.finite_eps.passed
    assert "worst x = (" in repr(report)
    assert gkm.check_influence(error_on(F, MEANS), corrected, F, x)


@pytest.mark.parametrize("p", [2, pytest.param(6, marks=pytest.mark.optimized)])
def test_a_users_mean_and_covariance(p):
    rng = np.random.default_rng(p)
    root, mean, x = rng.normal(size=(p, p)), rng.normal(size=p), rng.normal(size=(3, p))
    cov = root @ root.T + np.eye(p)

    def moments(G):
        mean = G.expect(lambda x: x)
        return mean, G.expect(lambda x: jnp.outer(x - mean, x - mean))

    first, second = gkm.influence(moments, gkm.Normal(mean, cov=cov), x)
    assert_allclose(first, x - mean, atol=1e-7)
    assert_allclose(second, (x - mean)[:, None] * (x - mean)[:, :, None] - cov, atol=1e-6)


def test_two_means_of_elliptical_components_is_exact_in_any_dimension():
    """The boundary is a plane, so a cell's mean is that of a truncated normal."""
    rng, p = np.random.default_rng(0), 8
    means, roots = rng.normal(size=(2, p)), rng.normal(size=(2, p, p)) / 3
    covs, priors, x = roots @ roots.mT, np.array([0.4, 0.6]), rng.normal(size=p)
    F = gkm.Mixture([gkm.Normal(m, cov=c) for m, c in zip(means, covs, strict=True)], priors)

    def lloyd(t, eps):
        for _ in range(200):
            normal = t[1] - t[0]
            spreads = np.sqrt(covs @ normal @ normal)
            z = (t.mean(axis=0) - means) @ normal / spreads
            below = stats.norm.cdf(z)[:, None] * means - (stats.norm.pdf(z) / spreads)[:, None] * (
                covs @ normal
            )
            left = eps * ((x - t.mean(axis=0)) @ normal < 0)
            mass, moment = (
                (1 - eps) * priors @ stats.norm.cdf(z) + left,
                (1 - eps) * priors @ below + left * x,
            )
            t = np.array(
                [moment / mass, ((1 - eps) * priors @ means + eps * x - moment) / (1 - mass)]
            )
        return t

    fit = gkm.fit(MEANS, F)
    down, t, up = (lloyd(fit.centers, eps) for eps in (-1e-4, 0, 1e-4))
    assert fit.error is None
    assert_allclose(fit.centers, t, atol=1e-9)
    assert_allclose(fit.objective, gkm.objective(MEANS, t, F), 1e-12)
    assert_allclose(gkm.influence(centers(MEANS), F, x, 2), (up - 2 * t + down) / 1e-8, 0, 1e-5)


@pytest.mark.parametrize("k", [2, 3])
def test_the_probe_agrees_with_the_moments(k):
    """`Power(2)` takes the route of any penalty, and `Squared` a route of its own."""
    F = gkm.Mixture([gkm.StudentT(6, mean) for mean in np.pad(SCALENE[:k], [(0, 0), (0, 2)])])
    x, order = np.append(X, [1.0, -0.5]), 4 - k
    methods = gkm.GeneralizedKMeans(k), gkm.GeneralizedKMeans(k, penalties.Power(2))
    both = [gkm.influence(partial(gkm.fit, method), F, x, order) for method in methods]
    assert_allclose(both[0].centers, both[1].centers, 0, 1e-6)
    assert_allclose(both[0].objective, both[1].objective, 0, 1e-6)


@pytest.mark.optimized
def test_quasi_monte_carlo_comes_with_its_error():
    """The covariance is along the axes, so 2-means is that of the first coordinate."""
    p, x = 5, np.array([-2.1, 0.6, 0.7, -0.3, 1.0])
    family = lambda loc: gkm.Normal(loc, cov=np.diag([1.0, 0.5, 0.8, 0.3, 0.6]))  # noqa: E731
    tilted = stats.ortho_group.rvs(p, random_state=3)
    F = spherical(p, 0.3, family=family)
    F = gkm.Mixture(
        [gkm.Normal(tilted @ C.loc, cov=tilted @ C.cov @ tilted.T) for C in F.components], F.weights
    )
    method = gkm.GeneralizedKMeans(2, penalties.Absolute())
    fit = gkm.fit(method, F)
    assert (abs(fit.centers @ tilted[:, 1:]) <= fit.error.max()).all()
    assert 0 < fit.error.max() < 1e-2
    value, error = gkm.influence(centers(method), F, tilted @ x, return_error=True)
    assert 0 < error.max() < 2e-2
    with pytest.warns(RuntimeWarning, match="quasi-Monte Carlo"):
        formula = analytic.center_influence(method, F, tilted @ x)
    assert abs(value - formula).max() < 2 * error.max()


def test_four_cells_at_a_corner_have_no_second_order():
    F = gkm.Mixture([gkm.Normal([a, b]) for a in (-1.5, 1.5) for b in (-1.5, 1.5)])
    method = gkm.GeneralizedKMeans(4)
    formula = analytic.center_influence(method, F, X[:2])
    assert_allclose(gkm.influence(centers(method), F, X[:2]), formula, 0, 1e-6)
    with pytest.raises(ValueError, match="four cells meet"):
        gkm.influence(centers(method), F, X[:2], 2)
