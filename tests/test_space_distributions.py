"""Models and error rates in p dimensions, and users' generators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import MEANS, spherical
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxgkm as gkm
from jaxgkm import rules

KEY = jax.random.key(0)
LOC = np.array([0.5, -1.0, 2.0])
COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])


def student_generator(df, p):
    return lambda q: (1 + q / df) ** (-(df + p) / 2)


LAWS = {
    "normal": lambda: (gkm.Normal(LOC, cov=COV), stats.multivariate_normal(LOC, COV), COV),
    "t": lambda: (gkm.StudentT(5, LOC, shape=COV), stats.multivariate_t(LOC, COV, 5), COV * 5 / 3),
    "generator": lambda: (
        gkm.Spherical(student_generator(5, 3), LOC, 2.0),
        stats.multivariate_t(LOC, 4 * np.eye(3), 5),
        np.eye(3) * 20 / 3,
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_density_moments_and_draws(name):
    F, law, cov = LAWS[name]()
    x = np.random.default_rng(0).normal(size=(2, 4, 3)) * 3
    assert_allclose(F.pdf(x), law.pdf(x), 1e-11)
    mean, second = F.expect(lambda x: (x, jnp.outer(x - LOC, x - LOC)))
    assert_allclose(mean, LOC, 1e-9)
    assert_allclose(second, cov, atol=1e-8)
    draws = (F.sample(KEY, 5000).x - LOC) @ np.linalg.inv(
        np.linalg.cholesky(law.cov if name == "normal" else law.shape)
    ).T
    radial = stats.chi2(3, scale=1 / 3) if name == "normal" else stats.f(3, 5)
    assert stats.kstest((draws**2).mean(axis=1), radial.cdf).pvalue > 0.01
    assert (
        stats.kstest(draws[:, 2] / np.linalg.norm(draws, axis=1), stats.uniform(-1, 2).cdf).pvalue
        > 0.01
    )


def test_a_contaminated_mixture_keeps_its_groups():
    F = gkm.contaminate(spherical(2, 0.25, 40.0), [0.0, 9.0], 0.2, group=0)
    sample = F.sample(KEY, 4000)
    assert (sample.groups == (sample.x[:, 0] > 0)).all()
    assert_allclose(
        [(sample.x == [0, 9]).all(axis=1).mean(), sample.groups.mean()], [0.2, 0.6], atol=0.025
    )
    assert_allclose(F.expect(lambda x: x), [8, 1.8], 1e-10)
    assert_allclose(sample.expect(lambda x: x), sample.x.mean(axis=0), 1e-12)


@pytest.mark.parametrize(
    ("generator", "law"),
    [
        (lambda q: jnp.exp(-jnp.sqrt(q)), stats.laplace(1, 2)),
        (lambda q: 7 * jnp.exp(-(q**4)), stats.gennorm(8, 1, 2)),
        (lambda q: 1.0 * (q <= 1), stats.uniform(-1, 4)),
        (student_generator(2.5, 1), stats.t(2.5, 1, 2)),
    ],
)
def test_a_generator_on_the_line(generator, law):
    F, x, q = gkm.Spherical(generator, 1, 2), np.array([-9, -0.5, 1, 2.9, 30]), [0.01, 0.5, 0.7]
    assert_allclose(F.pdf(x), law.pdf(x), 1e-10, 1e-200)
    assert_allclose(F.cdf(x), law.cdf(x), 1e-9, 1e-14)
    assert_allclose(F.quantile(q), law.ppf(q), 1e-9)
    assert_allclose(F.expect(lambda x: (x - 1) ** 2), law.var(), 1e-8)
    both = gkm.Mixture([gkm.Normal(50), F]).sample(KEY, 4000)
    assert stats.kstest(both.x[both.groups == 1], law.cdf).pvalue > 0.01


def test_two_means_of_a_uniform_disc_and_a_second_one():
    """A centre lies in each disc, so the second order of each is that of a plain mean."""
    disc = lambda q: 1.0 * (q <= 1)  # noqa: E731
    F = gkm.Mixture([gkm.Spherical(disc, [-2, 0]), gkm.Spherical(disc, [2, 1], 1.5)])
    fit = gkm.fit(MEANS, F)
    assert_allclose(fit.centers, [[-2, 0], [2, 1]], atol=1e-9)
    assert_allclose(fit.objective, (1 + 1.5**2) / 4, 1e-9)
    # The cap beyond half the radius.
    cap = (np.pi / 3 - 3**0.5 / 4) / np.pi
    assert_allclose(gkm.error_rate(rules.Linear([1, 0], 1.5), F), cap / 2, 1e-8)


def test_an_unnamed_jump_is_reported_and_a_named_one_is_exact():
    F, center = gkm.Normal([1.0, 0.0]), np.array([0.0, 0.5])

    def inside(x):
        return jnp.sum((x - center) ** 2) <= 4

    assert_allclose(F.expect(inside, gkm.Cells([center], [2])), stats.ncx2.cdf(4, 2, 1.25), 1e-9)
    with pytest.raises(ValueError, match="no break is named"):
        F.expect(inside)


def test_quasi_monte_carlo_expectation():
    F = gkm.Normal(np.zeros(6), cov=np.diag(np.linspace(0.2, 1, 6)))
    value, error = F.expect(lambda x: jnp.cos(x.sum()), return_error=True)
    assert abs(value - np.exp(-1.8)) < error < 0.03
    with pytest.warns(RuntimeWarning, match="quasi-Monte Carlo, with an error of"):
        F.expect(lambda x: jnp.cos(x.sum()))


def cell_probability(centers, j, mean, cov, df=None):
    """An orthant probability, by SciPy."""
    others = np.delete(centers, j, axis=0)
    normals, levels = others - centers[j], ((others**2).sum(axis=1) - centers[j] @ centers[j]) / 2
    shift, spread = normals @ mean, normals @ cov @ normals.T
    if df is None:
        return stats.multivariate_normal(shift, spread, abseps=1e-9, releps=1e-9).cdf(levels)
    return stats.multivariate_t(shift, spread, df).cdf(levels, maxpts=10**6, random_state=0)


@pytest.mark.parametrize(
    ("k", "p", "df"), [(2, 7, 3), (3, 2, None), (3, 7, None), (3, 3, 4), (4, 3, None)]
)
def test_error_rates_of_any_centres(k, p, df):
    rng = np.random.default_rng(k * p)
    means, roots = rng.normal(size=(k, p)) * 1.5, rng.normal(size=(k, p, p)) / 2
    covs, priors = roots @ roots.mT + np.eye(p) / 4, rng.dirichlet([5] * k)
    laws = [
        gkm.StudentT(df, m, shape=c) if df else gkm.Normal(m, cov=c)
        for m, c in zip(means, covs, strict=True)
    ]
    F, centers = gkm.Mixture(laws, priors), means + rng.normal(size=(k, p)) / 3
    centers[:, 0] *= -1
    right = np.array(
        [[cell_probability(centers, j, means[g], covs[g], df) for j in range(k)] for g in range(k)]
    )
    right *= priors[:, None]
    tolerance = 1e-7 if k == 2 or (k, df) == (3, None) else 2e-6
    best = 1 - right[optimize.linear_sum_assignment(-right)].sum()
    assert_allclose(gkm.error_rate(centers, F), best, 0, tolerance)
    ordered = 1 - right[np.argsort(means[:, 0]), np.argsort(centers[:, 0])].sum()
    assert_allclose(gkm.error_rate(centers, F, "order"), ordered, 0, tolerance)


def test_error_rates_on_a_sample():
    sample = spherical(3).sample(KEY, 300)
    centers = np.array([[1.0, 0.3, 0.0], [-1.0, 0.0, 0.2]])
    labels = rules.NearestCenter(centers).predict(sample.x)
    assert (labels == ((sample.x[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)).all()
    assert_allclose(gkm.error_rate(centers, sample), (labels == sample.groups).mean())


def test_a_linear_bayes_rule_is_in_closed_form():
    F = gkm.Mixture([gkm.Normal(-LOC, cov=COV), gkm.Normal(LOC, cov=COV)], [0.3, 0.7])
    delta, odds = 2 * (LOC @ np.linalg.solve(COV, LOC)) ** 0.5, np.log(7 / 3)
    expected = 0.3 * special.ndtr(odds / delta - delta / 2) + 0.7 * special.ndtr(
        -odds / delta - delta / 2
    )
    assert isinstance(gkm.bayes_rule(F), rules.Linear)
    assert_allclose(gkm.bayes_error(F), expected, 1e-12)


@pytest.mark.parametrize("p", [2, 3, 20])
def test_a_curved_bayes_rule(p):
    """N(0, I) against N(m, 4I): the first group wins inside a ball."""
    m = 2 * np.eye(p)[1]
    F = gkm.Mixture([gkm.Normal(0 * m), gkm.Normal(m, 2)], [0.4, 0.6])
    center, squared = -m / 3, 8 / 3 * (p * np.log(2) + np.log(4 / 6)) + 16 / 9
    expected = 0.4 * stats.ncx2.sf(squared, p, 4 / 9) + 0.6 * stats.ncx2.cdf(squared / 4, p, 16 / 9)
    assert_allclose(gkm.bayes_error(F), expected, 0, 2e-7)
    x = np.random.default_rng(0).normal(size=(50, p)) * 1.4
    assert (gkm.bayes_rule(F).predict(x) == (((x - center) ** 2).sum(axis=1) > squared)).all()


def test_the_bayes_error_of_three_groups():
    means = np.array([[0.0, 0.0], [2.0, 0.5], [0.5, 2.5]])
    F = gkm.Mixture([gkm.Normal(mean) for mean in means])
    right = sum(cell_probability(means, j, means[j], np.eye(2)) for j in range(3)) / 3
    assert_allclose(gkm.bayes_error(F), 1 - right, 0, 2e-7)


@pytest.mark.parametrize("p", [1, 2])
def test_offsets_move_a_boundary_and_its_derivative_is_the_density(p):
    F, centers = gkm.Normal(np.zeros(p)), np.outer([-1, 1], np.eye(p)[0])

    def left(offset):
        cells = gkm.Cells(centers, offsets=jnp.stack([offset, 0.0]))
        return F.expect(lambda x: jnp.ravel(x)[0] <= offset / 4, cells)

    with jax.enable_x64():
        assert_allclose(
            jax.value_and_grad(left)(1.2), [special.ndtr(0.3), stats.norm.pdf(0.3) / 4], 1e-8
        )


def test_a_curved_bayes_error_has_one_derivative():
    def error(scale):
        return gkm.bayes_error(gkm.Mixture([gkm.Normal([0.0, 0.0]), gkm.Normal([2.0, 0.0], scale)]))

    with jax.enable_x64():
        assert_allclose(jax.grad(error)(2.0), (error(2.01) - error(1.99)) / 0.02, 1e-3)
        with pytest.raises(NotImplementedError, match="only the first derivative"):
            jax.hessian(error)(2.0)
