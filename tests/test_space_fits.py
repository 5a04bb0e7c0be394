"""Fits and objectives of distributions for any k, p and trimming."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import MEANS, MEDOIDS, centers, normals, spherical
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jaxgkm as gkm
from jaxgkm import Status, analytic, penalties

TRIMMED = gkm.GeneralizedKMeans(2, alpha=0.1)


def random_model(rng, p):
    def component():
        root = rng.normal(size=(p, p)) * rng.uniform(0.2, 1)
        return gkm.Normal(rng.normal(size=p) * 2.5, cov=root @ root.T + 0.05 * np.eye(p))

    F = gkm.Mixture([component() for _ in range(3)], rng.dirichlet([2, 2, 2]))
    return gkm.contaminate(F, rng.normal(size=p) * rng.choice([2, 8]), rng.uniform(0.005, 0.15))


@pytest.mark.parametrize(
    ("p", "method"),
    [
        (1, gkm.GeneralizedKMeans(4, penalties.Absolute())),
        (1, gkm.GeneralizedKMeans(3, alpha=0.1)),
        (2, gkm.GeneralizedKMeans(3, penalties.Absolute())),
        (2, gkm.GeneralizedKMeans(2, penalties.Tukey(2.0), alpha=0.1)),
    ],
)
def test_no_local_run_beats_the_search(p, method):
    rng = np.random.default_rng(p)
    for seed in range(4):
        F = random_model(rng, p)
        fit = gkm.fit(method, F)
        assert_allclose(gkm.objective(method, fit.centers, F), fit.objective, 1e-8)
        for start in F.sample(jax.random.key(seed), 6 * method.k).x.reshape(6, method.k, p):
            with warnings.catch_warnings(action="ignore"):
                assert gkm.fit(method, F, init=start).objective >= fit.objective * (1 - 1e-8)


def test_an_optimum_off_the_axis_and_its_tie():
    """Two wide groups are best split across the axis; a narrow third leaves that a mirror pair."""
    tall = np.diag([1.0, 9.0])
    F = gkm.Mixture([gkm.Normal([-1, 0], cov=tall), gkm.Normal([1, 0], cov=tall)])
    half = 3 * (2 / np.pi) ** 0.5
    assert_allclose(gkm.fit(MEANS, F).centers, [[0, -half], [0, half]], atol=1e-9)

    F = gkm.Mixture([gkm.Normal([0, 3]), gkm.Normal([0, -3]), gkm.Normal([4, 0])], [0.3, 0.3, 0.4])
    with pytest.warns(RuntimeWarning, match="tie"):
        assert gkm.fit(MEANS, F).status == Status.TIED
    with pytest.raises(ValueError, match=r"no influence function.*tie"):
        gkm.influence(centers(MEANS), F, [1.0, 1.0])


def test_a_symmetric_model_proves_a_tie_that_one_start_cannot_find():
    method = gkm.GeneralizedKMeans(3, n_starts=1)
    with pytest.warns(RuntimeWarning, match="tie"):
        fit = gkm.fit(method, spherical(2, delta=2.0))
    mirrored = gkm.objective(method, -fit.centers, spherical(2, delta=2.0))
    assert_allclose(mirrored, fit.objective, 1e-9)


def test_heavy_contamination_breaks_the_symmetry():
    """Erratum 4: under 0.9 N(±1, 1) + 0.1 N(±1, 10²) the symmetric centres are not the best."""
    wide = lambda q: 0.9 * jnp.exp(-q / 2) + 0.01 * jnp.exp(-q / 200)  # noqa: E731
    F = gkm.Mixture([gkm.Spherical(wide, -1), gkm.Spherical(wide, 1)])
    with pytest.warns(RuntimeWarning, match="tie"):
        fit = gkm.fit(MEANS, F)
    assert_allclose(np.sort(abs(fit.centers[:, 0])), [0.348, 12.094], atol=1e-3)
    assert_allclose([fit.objective, gkm.error_rate(fit, F)], [7.695, 0.4966], atol=1e-3)


def test_a_circle_of_optima_is_singular():
    F = gkm.Mixture([gkm.Normal([0, 0]), gkm.Normal([0, 0], 2)])
    with pytest.warns(RuntimeWarning, match="singular"):
        fit = gkm.fit(MEANS, F)
    assert_allclose(np.linalg.norm(fit.centers, axis=1), 1.5 * (2 / np.pi) ** 0.5, 1e-6)
    with pytest.raises(ValueError, match=r"no influence function.*singular"):
        gkm.influence(centers(MEANS), F, [1.0, 1.0])


def test_one_centre_is_the_mean():
    F = gkm.Mixture([gkm.Normal([0, 1, 2]), gkm.StudentT(3, [4, 0, 0], 2)], [0.75, 0.25])
    fit = gkm.fit(gkm.GeneralizedKMeans(1), F)
    assert_allclose(fit.centers, [[1, 0.75, 1.5]], atol=1e-9)
    assert_allclose(fit.objective, 0.75 * 3 + 0.25 * 36 + 0.75 * 0.25 * 21, 1e-9)


def test_a_spatial_median_sticks_to_an_atom():
    x = np.array([-1.2, 0.3])
    fit = gkm.fit(MEDOIDS, gkm.contaminate(spherical(2), x, 0.2))
    assert fit.status == Status.SUCCESS
    assert (fit.centers[0] == x).all()


def test_a_remote_outlier_takes_a_centre_unless_it_is_trimmed():
    F, x = spherical(2), np.array([30.0, 40.0])
    assert_allclose(gkm.fit(MEANS, gkm.contaminate(F, x, 0.002)).centers, [[0, 0], x], atol=1e-9)
    lighter = gkm.GeneralizedKMeans(2, alpha=1 - 0.9 / 0.95)
    trimmed, clean = gkm.fit(TRIMMED, gkm.contaminate(F, x, 0.05)), gkm.fit(lighter, F)
    assert_allclose(trimmed.centers, clean.centers, atol=1e-9)
    assert_allclose([trimmed.radius, trimmed.objective], [clean.radius, clean.objective], 1e-9)


@pytest.mark.parametrize("p", [1, 2])
def test_trimming_just_the_outliers(p):
    F = spherical(p, 0.4, 8.0)
    fit = gkm.fit(TRIMMED, gkm.contaminate(F, np.full(p, 1e6), 0.1))
    clean = gkm.fit(MEANS, F)
    assert_allclose(fit.centers, clean.centers, atol=1e-7)
    assert_allclose(fit.objective, clean.objective, 1e-7)


def trimmed_objective(t, x, eps, alpha):
    """Of r² under ½N(−3, 1) + ½N(3, 1) with an atom, by its quantile function."""
    law = stats.Mixture([stats.Normal(mu=-3, sigma=1), stats.Normal(mu=3, sigma=1)])
    d = abs(x - t).min()

    def mass(r):
        inner = np.minimum(r, (t[1] - t[0]) / 2)
        parts = (
            law.cdf(t[0] + inner) - law.cdf(t[0] - r) + law.cdf(t[1] + r) - law.cdf(t[1] - inner)
        )
        return (1 - eps) * parts + eps * (d <= r)

    radius = optimize.bisect(lambda r: mass(r) - (1 - alpha), 0, 50, xtol=1e-14)
    ends = np.unique(np.minimum([0, d, (t[1] - t[0]) / 2, radius], radius))
    pieces = integrate.tanhsinh(lambda r: 2 * r * (1 - alpha - mass(r)), ends[:-1], ends[1:])
    return pieces.integral.sum() / (1 - alpha)


@pytest.mark.parametrize("x", [4.4, 4.9, 5.0, 5.2, 7.0])
def test_an_atom_near_the_trimming_edge(x):
    fit = gkm.fit(TRIMMED, gkm.contaminate(normals(delta=6.0), x, 0.08))
    assert_allclose(trimmed_objective(fit.centers[:, 0], x, 0.08, 0.1), fit.objective, 1e-8)
    for start in [-3, 2.7], [-3, 3.6]:
        best = optimize.minimize(trimmed_objective, start, (x, 0.08, 0.1), "Nelder-Mead")
        assert best.fun >= fit.objective - 1e-8


def test_the_objective_on_trimmed_data():
    x = np.random.default_rng(0).normal(size=(500, 2))
    t = np.array([[-1.0, 0.0], [1.0, 0.5]])
    losses = np.sort(((x[:, None] - t) ** 2).sum(axis=2).min(axis=1))
    for options, kept in [
        ({"alpha": 0.07}, 465),
        ({"alpha": 0.0719}, 465),
        ({"n_trimmed": 3}, 497),
    ]:
        value = gkm.objective(gkm.GeneralizedKMeans(2, **options), t, x)
        assert_allclose(value, losses[:kept].mean(), 1e-12)


@pytest.mark.parametrize("p", [2, 4])
def test_the_objectives_hessian_is_minus_m(p):
    F = spherical(p, 0.3)
    t = gkm.fit(MEDOIDS, F).centers
    with jax.enable_x64():
        hessian = jax.hessian(lambda t: gkm.objective(MEDOIDS, t, F))(t)
    assert_allclose(-np.reshape(hessian, (2 * p, 2 * p)), analytic.m_matrix(MEDOIDS, F), atol=1e-7)


def test_derivatives_in_the_model_and_in_alpha():
    def radius(parameters):
        alpha, shift, scale = parameters
        F = gkm.Mixture([gkm.Normal([-1.5, 0.0]), gkm.Normal(jnp.stack([1.5, shift]), scale)])
        return gkm.fit(gkm.GeneralizedKMeans(2, alpha=alpha), F).radius

    at = np.array([0.1, 0.4, 0.8])
    with jax.enable_x64():
        slopes = [(radius(at + d) - radius(at - d)) / 2e-5 for d in 1e-5 * np.eye(3)]
        assert_allclose(jax.grad(radius)(at), slopes, 1e-6)


def test_under_jit_and_vmap_in_float32():
    def fit(shift):
        F = gkm.Mixture([gkm.Normal(jnp.stack([-shift, 0.0])), gkm.Normal([1.5, 0.5])])
        return gkm.fit(MEDOIDS, F)

    batch = jax.jit(jax.vmap(fit))(jnp.array([1.0, 2.5]))
    assert batch.centers.dtype == np.float32
    assert not batch.status.any()
    assert_allclose(batch.centers, [fit(1.0).centers, fit(2.5).centers], atol=1e-4)


def test_three_centres_on_the_line_to_second_order():
    F = gkm.Mixture([gkm.Normal(-3), gkm.StudentT(5), gkm.Normal(4, 1.5)], [0.3, 0.4, 0.3])
    method, x = gkm.GeneralizedKMeans(3, penalties.Huber(1.0)), np.array([-3.4, 0.6, 7.0])
    formula = analytic.center_influence(method, F, x, 2)
    assert_allclose(gkm.influence(centers(method), F, x, 2), formula, 0, 1e-8)
    assert not np.triu(analytic.m_matrix(method, F), 2).any()


def test_a_new_model_of_the_same_form_compiles_nothing(compilations):
    gkm.influence(centers(TRIMMED), spherical(2), [0.5, 1.0])
    compilations.clear()
    other = gkm.GeneralizedKMeans(2, alpha=0.2)
    gkm.influence(centers(other), spherical(2, 0.4, 4.0), np.ones((1000, 2)))
    assert not compilations


def test_a_trimmed_fit_in_space_lowers_for_a_gpu_without_calling_the_host():
    traced = jax.jit(lambda F: gkm.fit(TRIMMED, F).centers).trace(spherical(3))
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_mean_just_inside_the_rim_of_a_face():
    """The far mean lies on the boundary, at nearly the trimming radius from both centres."""
    F = spherical(5, 0.2, 4.0, lambda loc: gkm.StudentT(5, loc))
    method = gkm.GeneralizedKMeans(2, penalties.Tukey(3.0), alpha=0.1)
    t = np.pad([[2.0322, 0.6702], [2.0322, -0.6702]], [(0, 0), (0, 3)])
    x = F.sample(jax.random.key(0), 200_000).x
    assert_allclose(gkm.objective(method, t, F), gkm.objective(method, t, x), 5e-3)
