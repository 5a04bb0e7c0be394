"""TCLUST and MCD under distributions, and the integrals over curved cells that they rest on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import centers, normals, spherical
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import quad
from test_reference_values import PLANE, REFERENCE, model

import jaxgkm as gkm
from jaxgkm import analytic, rules
from jaxgkm.methods.gaussian.restriction import Determinants, Eigenvalues


def parameters(method):
    def functional(G):
        fit = gkm.fit(method, G)
        return jnp.concatenate([fit.centers.ravel(), fit.covariances.ravel(), fit.weights])

    return functional


def by_differences(functional, F, x, step=2e-4, group=None):
    """Both orders, from refits."""
    with jax.enable_x64(True):
        values = [functional(gkm.contaminate(F, x, i * step, group)) for i in range(5)]
    first, second = np.array([[-25, 48, -36, 16, -3], [35, -104, 114, -56, 11]]) @ np.array(values)
    return first / (12 * step), second / (12 * step**2)


def test_the_reference_values_on_the_line():
    cases = [case for case in REFERENCE["cases"] if case["method"]["name"] == "tclust"]
    assert len(cases) == 26
    for case in cases:
        F, method = (
            model(case["model"]),
            gkm.TClust(2, case["method"]["alpha"], case["method"]["c"]),
        )
        fit, name = gkm.fit(method, F), case["quantity"].removeprefix("if_")
        if case["x"] is not None:
            fit = gkm.influence(lambda G, method=method: gkm.fit(method, G), F, case["x"])
        half_widths = (fit.radius * np.sqrt(abs(fit.covariances.ravel())))[:, None]
        value = {
            "centres": fit.centers,
            "variances": fit.covariances,
            "weights": fit.weights,
            "regions": fit.centers + half_widths * np.array([[-1, 1]]),
        }[name]
        assert_allclose(value.ravel(), np.ravel(case["value"]), 0, case["tolerance"], err_msg=case)


def plane(case, scale=1.0):
    parts = [
        gkm.Normal(scale * np.array(part["loc"]), cov=scale**2 * np.array(part["cov"]))
        for part in case["components"]
    ]
    return gkm.Mixture(parts, [part["weight"] for part in case["components"]])


def test_the_reference_values_in_the_plane():
    cases = [case for case in PLANE["cases"] if case["method"]["name"] == "tclust"]
    for case, scale in zip(cases * 2, [1, 1, 1e-3, 1e3], strict=True):
        F, method = plane(case, scale), gkm.TClust(2, 0.1, case["method"]["c"])
        fit = gkm.fit(method, F)
        assert fit.restricted == (case["id"] == "tclust_active")
        assert_allclose(fit.centers / scale, case["centres"], 0, 1e-9)
        for order, name in (1, "if_centres"), (2, "if2_centres"):
            value = gkm.influence(parameters(method), F, scale * np.array(case["x"]), order)
            assert_allclose(value[:, :4].reshape(3, 2, 2) / scale, case[name], 0, 1e-5)


def round_pair(far, scales, weights):
    parts = [gkm.Normal([0.0, 0.0], cov=scales[0] ** 2 * np.eye(2))]
    return gkm.Mixture([*parts, gkm.Normal(far, cov=scales[1] ** 2 * np.eye(2))], weights)


CURVED = {
    "tied eigenvalues": (round_pair([9.0, 0], [1, 1], [0.5, 0.5]), 12, [0.7, -0.4]),
    "tied and clipped": (round_pair([12.0, 0], [1, 2], [0.5, 0.5]), 2, [11.0, 0.8]),
    "all clipped": (round_pair([3.5, 0], [1, 1], [0.5, 0.5]), 1, [0.7, -0.4]),
    "a cell with a hole": (round_pair([1.0, 0.5], [3, 0.4], [0.5, 0.5]), 200, [-2.0, 1.0]),
}


@pytest.mark.parametrize("name", CURVED)
def test_both_orders_agree_with_refits(name):
    F, c, x = CURVED[name]
    functional = parameters(gkm.TClust(2, 0.1, c))
    for order, expected in enumerate(by_differences(functional, F, x), 1):
        atol = abs(expected).max() * (1e-7, 2e-4)[order - 1]
        assert_allclose(gkm.influence(functional, F, x, order), expected, 0, atol)


@pytest.mark.optimized
def test_unlike_ellipsoids_that_overlap():
    first = gkm.Normal([-1.8, 0, 0.2], cov=[[1.2, 0.4, 0], [0.4, 0.8, 0.2], [0, 0.2, 0.5]])
    second = gkm.Normal([1.9, 0.6, -0.3], cov=[[0.6, -0.25, 0.1], [-0.25, 1.1, 0], [0.1, 0, 1.5]])
    F, x = gkm.Mixture([first, second], [0.55, 0.45]), [-2.0, 0.4, 0.3]
    functional = parameters(gkm.TClust(2, 0.1, 3))
    assert_allclose(gkm.influence(functional, F, x), by_differences(functional, F, x)[0], 0, 1e-6)


def test_a_fit_to_a_large_sample_is_near_that_to_its_law():
    F, c, _ = CURVED["a cell with a hole"]
    x, method = F.sample(jax.random.key(0), 200_000).x, gkm.TClust(2, 0.1, c)
    law, rows = gkm.fit(method, F), gkm.fit(method, x)
    assert_allclose(law.centers, rows.centers, atol=0.05)
    assert_allclose(law.covariances, rows.covariances, 0.03, 0.05)
    assert_allclose(law.objective, rows.objective, atol=0.01)
    assert_allclose(law.is_trimmed(x).mean(), 0.1, atol=0.003)


def test_the_mixture_likelihood():
    F = gkm.Mixture([gkm.Normal(-2, 0.6), gkm.Normal(1.5, 1.3)], [0.4, 0.6])
    fit = gkm.fit(gkm.TClust(2, 1e-9, 50, likelihood="mixture"), F)
    assert_allclose(fit.centers.ravel(), [-2, 1.5], atol=1e-6)
    assert_allclose(fit.covariances.ravel(), [0.36, 1.69], atol=1e-6)
    functional = parameters(gkm.TClust(2, 0.1, 50, likelihood="mixture"))
    assert_allclose(
        gkm.influence(functional, F, 0.7), by_differences(functional, F, 0.7)[0], 0, 1e-6
    )


def test_the_global_optimum_gives_a_remote_mass_a_cluster_once_alpha_cannot_hold_it():
    held, lost = (
        gkm.fit(gkm.TClust(2, 0.05), gkm.contaminate(normals(delta=5), 200.0, eps)).centers
        for eps in (0.04, 0.07)
    )
    assert abs(held).max() < 3
    assert_allclose(lost[1], 200)


@pytest.mark.parametrize("p", [1, 3, 5])
def test_the_mcd_at_a_normal(p):
    rng = np.random.default_rng(p)
    root = np.eye(p) + rng.normal(size=(p, p)) / 3
    root *= np.geomspace(1e-2, 1e2, p)[:, None]
    F, method = gkm.Normal(root[:, 0], cov=root @ root.T), gkm.MCD(keep=0.75)
    fit, scales = gkm.fit(method, F), np.linalg.norm(root, axis=1)
    for own in fit, fit.raw:
        assert_allclose(own.centers[0] / scales, root[:, 0] / scales, atol=1e-8)
        assert_allclose(own.covariances[0] / root.dot(root.T), 1, 1e-6)
    x = (
        root[:, 0] + np.linspace(0.2, 2.5, 9)[:, None] * rng.normal(size=(9, p)) @ root.T
    ).squeeze()
    curve = gkm.influence(
        lambda G: (gkm.fit(method, G).centers, gkm.fit(method, G).raw.centers), F, x
    )
    for value, reweight in zip(curve, (True, False), strict=True):
        formula = analytic.mcd_center_influence(gkm.MCD(keep=0.75, reweight=reweight), F, x)
        assert_allclose(value / scales, formula / scales, atol=1e-7)


def test_the_covariance_of_the_mcd_is_the_mean_square_of_its_influence():
    method, q, r = gkm.MCD(keep=0.75), *stats.norm.ppf([0.875, 0.9875])

    def square(x):
        return analytic.mcd_center_influence(method, gkm.Normal(), x).item() ** 2 * stats.norm.pdf(
            x
        )

    expected = 2 * (quad(square, 0, q)[0] + quad(square, q, r)[0])
    assert_allclose(gkm.asymptotic_covariance(method, gkm.Normal()), [[expected]], 1e-9)


@pytest.mark.parametrize("restriction", [Eigenvalues(3.0), Determinants(2.0, 2.5)])
def test_a_restriction_has_two_derivatives_where_eigenvalues_tie(restriction):
    with jax.enable_x64(True):
        scatters = jnp.array([np.diag([1.0, 1, 6]), np.diag([2.2, 2.2, 2.2])])
        change = np.random.default_rng(0).normal(size=(2, 3, 3))
        masses, change = jnp.array([0.4, 0.6]), change + change.transpose(0, 2, 1)

        @jax.jit
        def by_eigenvalues(t):
            root = restriction.factors(
                scatters + t * change, masses, (np.eye(3)[None].repeat(2, 0),)
            )[0].root
            return root @ root.mT

        def first(t):
            return jax.jvp(
                lambda t: restriction.covariances(scatters + t * change, masses), (t,), (1.0,)
            )

        (value, slope), (_, bend) = jax.jit(lambda t: jax.jvp(first, (t,), (1.0,)))(0.0)
        below, middle, above = (by_eigenvalues(t) for t in (-1e-4, 0.0, 1e-4))
        assert_allclose(value, middle, atol=1e-12)
        assert_allclose(slope, (above - below) / 2e-4, atol=1e-6)
        assert_allclose(bend, (above - 2 * middle + below) / 1e-8, atol=1e-5)


@pytest.mark.parametrize("p", [2, 3])
def test_the_error_of_a_rule_with_a_round_boundary(p):
    """Cluster 0 is a ball, whose mass is a non-central χ², even from a mean on its surface."""
    rule = rules.Quadratic(np.zeros((2, p)), np.array([1.0, 4.0])[:, None, None] * np.eye(p))
    square = p * np.log(4) / 0.75
    for far in 0.4, square**0.5, 5.0:
        F = gkm.Mixture([gkm.Normal(np.zeros(p)), gkm.Normal(far * np.ones(p) / p**0.5, 2.0)])
        exact = (stats.chi2.sf(square, p) + stats.ncx2.cdf(square / 4, p, far**2 / 4)) / 2
        value, bound = gkm.error_rate(rule, F, return_error=True)
        assert_allclose(value, exact, atol=1e-9 if p == 2 else 1e-6 + bound)
        assert bound < 1e-4


def test_what_a_distribution_cannot_take():
    F = spherical(2)
    for message, method in {
        "n_trimmed counts the rows": gkm.TClust(2, n_trimmed=3),
        "h counts the rows": gkm.MCD(h=5),
    }.items():
        with pytest.raises(ValueError, match=message):
            gkm.fit(method, F)
    with pytest.raises(ValueError, match="up to p = 30"):
        gkm.fit(gkm.TClust(2), spherical(40))
    with pytest.raises(ValueError, match="no influence function: a cluster is empty"):
        gkm.influence(centers(gkm.TClust(2)), normals(delta=1), 0.3)
