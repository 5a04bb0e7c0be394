"""Fisher's and the logistic rule; and the error rates and studies of every rule with scores."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import jaxgkm as gkm
from jaxgkm.rules import Discriminant, Quadratic

KEY = jax.random.key(0)
THREE = gkm.Mixture(
    [gkm.Normal([0, 0]), gkm.Normal([2, 1], cov=[[2, 0.5], [0.5, 1]]), gkm.StudentT(4, [-1, 2])],
    [0.5, 0.3, 0.2],
)
DATA = THREE.sample(KEY, 150)
METHODS = {
    "classical": gkm.FisherLDA(),
    "robust": gkm.FisherLDA(estimator=gkm.MCD(keep=0.75)),
    "logistic": gkm.Logistic(),
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("priors", [None, [0.2, 0.2, 0.6]])
@pytest.mark.parametrize("estimator", [None, gkm.MCD(keep=0.75)], ids=["classical", "robust"])
def test_fisher_s_rule_by_plain_formulas(estimator, priors, p):
    x, sizes = DATA.x[:, :p], np.bincount(DATA.groups)
    parts = [x[DATA.groups == g] for g in range(3)]
    if estimator:
        fits = [gkm.fit(estimator, part) for part in parts]
        means = [fit.centers[0] for fit in fits]
        pooled = np.average([fit.covariances[0] for fit in fits], 0, sizes)
    else:
        means = [part.mean(axis=0) for part in parts]
        pooled = np.average([np.cov(part.T) for part in parts], 0, sizes - 1)
    logs = np.column_stack([stats.multivariate_normal(mean, pooled).logpdf(x) for mean in means])
    posteriors = softmax(logs + np.log(priors or sizes), axis=1)
    fit = gkm.fit(gkm.FisherLDA(priors, estimator), gkm.Sample(x, groups=DATA.groups))
    assert_allclose(fit.centers, means)
    assert_allclose([fit.posteriors, fit.predict_proba(x)], [posteriors] * 2)
    assert_array_equal([fit.labels, fit.predict(x)], [posteriors.argmax(axis=1)] * 2)
    error = gkm.error_rate(fit, gkm.Sample(x, groups=DATA.groups))
    assert_allclose(error, np.mean(fit.labels != DATA.groups))


@pytest.mark.parametrize("groups", [DATA.groups, DATA.groups % 2], ids=["three", "two"])
def test_the_logistic_rule_equals_scikit_learn_s(groups):
    fit = gkm.fit(gkm.Logistic(), gkm.Sample(DATA.x, groups=groups))
    peer = LogisticRegression(alpha=0, tol=1e-12, max_iter=9999).fit(DATA.x, groups)
    assert_allclose(fit.posteriors, peer.predict_proba(DATA.x), atol=1e-6)
    assert_allclose(fit.objective, -peer.predict_log_proba(DATA.x)[np.arange(150), groups].mean())


@each_method
def test_units_offsets_and_weights(method):
    counts = np.arange(150) % 3
    expected = gkm.fit(
        method, gkm.Sample(DATA.x.repeat(counts, 0), None, DATA.groups.repeat(counts))
    )
    x = (DATA.x + 1e7) * [1e-80, 1e80]
    fit = gkm.fit(method, gkm.Sample(x, counts / 7, np.where(counts, DATA.groups, -1)))
    assert_allclose(fit.posteriors, expected.predict_proba(DATA.x), atol=1e-6)


@each_method
def test_batches_and_a_caller_s_transformations(method):
    expected = gkm.fit(method, DATA)
    x = np.stack([DATA.x, DATA.x[:, [0, 0]], DATA.x, DATA.x * np.nan])
    groups = np.stack([DATA.groups, DATA.groups, DATA.groups % 2, DATA.groups])
    with pytest.warns(RuntimeWarning, match="3 of 4.*NaN.*hyperplane.*a group has no rows"):
        fits = gkm.fit_batch(method, x, groups=groups)
    assert_allclose(fits.coefficients[0], expected.coefficients)
    assert np.isnan(fits.coefficients[1:]).all()

    def fit(x, groups=DATA.groups):
        return gkm.fit(method, gkm.Sample(x, groups=groups, n_groups=3))

    traced = jax.jit(jax.vmap(fit))(x, groups)
    assert_array_equal(traced.status, fits.status)
    assert_allclose(traced.coefficients[0], expected.coefficients, atol=1e-4)
    change = np.random.default_rng(0).normal(size=DATA.x.shape)
    slope = (jax.grad(lambda x: fit(x).intercepts[1])(DATA.x) * change).sum()
    ahead, behind = (fit(DATA.x + step * change).intercepts[1] for step in (1e-6, -1e-6))
    assert_allclose(slope, (ahead - behind) / 2e-6, 1e-3)


def test_separation_is_told_from_a_narrow_overlap_and_from_a_remote_row():
    rng, groups = np.random.default_rng(0), np.arange(60) % 2
    apart = rng.random((60, 2)) * [1, 5] * np.where(groups, 1, -1)[:, None] * [1, 0] + [
        0,
        1,
    ] * rng.normal(size=(60, 1))
    touching, overlapping, remote = apart.copy(), apart.copy(), rng.normal(size=(60, 2))
    touching[:6] = [[0, -1], [0, -1], [0, 0], [0, 1], [0, 2], [0, 2]]
    overlapping[:6] = touching[:6] - 1e-3 * apart[:6] * [1, 0]
    remote += groups[:, None]
    remote[1] = 1e12
    x = np.stack([apart, touching, overlapping, remote])
    for turned in x, x @ [[0.6, 0.8], [-0.8, 0.6]]:
        with pytest.warns(RuntimeWarning, match="separates the groups perfectly"):
            fits = gkm.fit_batch(gkm.Logistic(), turned, groups=groups)
        assert fits.status.tolist() == [gkm.Status.SEPARATED] * 2 + [0, 0]
        without = gkm.fit(gkm.Logistic(), gkm.Sample(turned[3], np.arange(60) != 1, groups))
        assert_allclose(fits.coefficients[3], without.coefficients, atol=1e-8)
    one_apart = gkm.Sample(DATA.x + 50 * (DATA.groups == 2)[:, None], groups=DATA.groups)
    with pytest.raises(ValueError, match="separates the groups perfectly"):
        gkm.fit(gkm.Logistic(), one_apart)


@pytest.mark.parametrize("p", [1, 2, 5])
def test_the_error_of_a_ball(p):
    F = gkm.Mixture([gkm.Normal(np.zeros(p)), gkm.StudentT(3, np.eye(p)[0] * 0, 2.0)], [0.6, 0.4])
    shifted = gkm.Mixture([gkm.Normal(np.ones(p)), gkm.Normal(np.zeros(p), 2.0)], [0.6, 0.4])
    rule = Quadratic(np.zeros((2, p)), [np.eye(p), 4 * np.eye(p)])
    square = p * np.log(4) / 0.75
    expected = 0.6 * stats.chi2.sf(square, p) + 0.4 * stats.f.cdf(square / 4 / p, p, 3)
    assert_allclose(gkm.error_rate(rule, F, "best", return_error=True)[0], expected, atol=2e-6)
    masses = np.array([0.6 * stats.ncx2.sf(square, p, p), 0.4 * stats.chi2.cdf(square / 4, p)])
    value, bound = gkm.error_rate(rule, shifted, "best", return_error=True)
    assert abs(value - min(masses.sum(), 1 - masses.sum())) < 1e-6 + bound < 1e-3


def test_scores_that_make_a_voronoi_diagram_have_its_error():
    centers = np.array([[0.0, 0.2], [2.0, 1.0], [-1.0, 1.5]])
    expected = gkm.error_rate(centers, THREE)
    linear = Discriminant(centers, -(centers**2).sum(axis=1) / 2)
    padded = Quadratic([*centers[::-1], [0, 0]], [np.eye(2) * 3] * 4, [1, 1, 1, 0])
    assert_allclose([gkm.error_rate(rule, THREE) for rule in (linear, padded)], expected, atol=2e-6)


def test_a_quadratic_rule_on_the_line_has_the_bayes_error_and_its_derivatives():
    def model(scale):
        return gkm.Mixture([gkm.Normal(1, 1), gkm.Normal(-1, scale)], [0.3, 0.7])

    def error(variance):
        return gkm.error_rate(Quadratic([1.0, -1.0], [1.0, variance], [0.3, 0.7]), model(2.0))

    assert_allclose(error(4.0), gkm.bayes_error(model(2.0)), 1e-12)
    for variance in 1.0, 2.0:
        slope = (error(variance + 1e-5) - error(variance - 1e-5)) / 2e-5
        assert_allclose(jax.grad(error)(variance), slope, 1e-3)


@pytest.mark.parametrize("p", [1, 2])
def test_a_study_scores_each_rule_as_error_rate_does(p):
    far = 1e6 * np.ones(p)
    F = gkm.Mixture([gkm.Normal(far + 2), gkm.Normal(far - 2, 1.5)], [0.4, 0.6])
    statistics = {
        "training": lambda fit, sample: gkm.error_rate(fit, sample),
        "test": lambda fit, _: gkm.error_rate(fit, F),
    }
    methods = METHODS | {"tclust": gkm.TClust(2)}
    scenarios = {"s": gkm.Scenario(F, far - 3, 0.05)}
    study = gkm.simulate(methods, scenarios, 200, 4, KEY, statistics=statistics, keep_values=True)
    assert_allclose(study.values[0, :, 0], study.values[0, :, 2], atol=1e-12)
    assert_allclose(study.values[0, :, 1], study.values[0, :, 3], atol=1e-4 if p > 1 else 1e-9)
    assert (study.mean[0, :, 1] < 0.15).all()
