"""TCLUST on data, against brute force, plain formulas and scikit-learn."""

from dataclasses import replace
from itertools import product

import jax
import numpy as np
import oracles
import pytest
from models import blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax
from sklearn.mixture import GaussianMixture

import jaxgkm as gkm
from jaxgkm._numerics.matrices import eigh
from jaxgkm.methods.gaussian.restriction import clipped

X = blobs(240, 3, 3, seed=3) * [1, 2, 0.5]
X[:8] = np.random.default_rng(1).normal(scale=30, size=(8, 3))
VARIANTS = {
    "eigen": gkm.TClust(3, restr_factor=4),
    "equal": gkm.TClust(3, equal_weights=True),
    "determinant": gkm.TClust(3, 0.1, 1.1, "determinant"),
    "shape": gkm.TClust(3, 0.1, 1.1, "determinant", 3),
    "mixture": gkm.TClust(3, restr_factor=4, likelihood="mixture"),
}


def deviance(values, masses, variances):
    return (masses[:, None] * (np.log(variances) + values / variances)).sum()


def best_clip(values, masses, c):
    """By a scan over the threshold, and then a scalar search."""

    def at(log_m):
        return deviance(values, masses, np.clip(values, np.exp(log_m), c * np.exp(log_m)))

    grid = np.linspace(np.log(values.max() / c / 1e4), np.log(values.max()), 200)
    best = grid[np.argmin(list(map(at, grid)))]
    m = np.exp(minimize_scalar(at, bounds=(best - 0.2, best + 0.2), options={"xatol": 1e-10}).x)
    return np.clip(values, m, c * m)


def test_the_restriction_equals_a_search_over_its_threshold():
    rng = np.random.default_rng(0)
    for _ in range(100):
        values = rng.lognormal(sigma=rng.uniform(0, 3), size=(3, 4)).round(1)
        values[:, -1] += 0.1
        masses, c = rng.integers(0, 5, 3) + np.array([1.0, 0, 0]), rng.choice([1, 2.5, 12, 1e3])
        with jax.enable_x64(True):
            ours = np.asarray(jax.jit(clipped)(values, masses, c))
        assert ours.max() <= c * ours.min() * (1 + 1e-14)
        assert (
            deviance(values, masses, ours)
            <= deviance(values, masses, best_clip(values, masses, c)) + 1e-11
        )


@pytest.mark.parametrize("p", [1, 2, 3, 7, 10])
def test_eigenvalues_of_graded_tied_and_singular_matrices(p):
    rng = np.random.default_rng(p)
    roots = rng.normal(size=(4, p, p))
    roots[1], roots[2, :, 1:], roots[3] = np.eye(p), 0, np.tril(np.ones((p, p)))
    roots[3] *= np.geomspace(1, 1e-12, p)[:, None]
    matrices = roots @ roots.mT
    with jax.enable_x64(True):
        values, vectors = map(np.asarray, jax.jit(eigh)(matrices, np.tile(np.eye(p), (4, 1, 1))))
    assert_allclose(vectors @ vectors.mT, [np.eye(p)] * 4, atol=1e-14)
    assert_allclose(vectors.mT @ (values[..., None] * vectors), matrices, atol=1e-12)
    assert_allclose(np.log(values[3]).sum(), 2 * np.log(np.diag(roots[3])).sum(), atol=1e-8)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_fit_is_a_fixed_point_and_reports_on_every_row(name):
    method = VARIANTS[name]
    fit, mixture = gkm.fit(method, X), name == "mixture"
    logs, kept = oracles.log_densities(fit, X), fit.labels >= 0
    density = logsumexp(logs, axis=1) if mixture else logs.max(axis=1)
    assert (~kept).sum() == round(240 * method.alpha)
    assert density[kept].min() > density[~kept].max()
    assert_allclose([fit.objective, fit.threshold], [density[kept].mean(), density[kept].min()])
    assert_array_equal(fit.predict(X), logs.argmax(axis=1))
    assert_array_equal(fit.labels[kept], logs.argmax(axis=1)[kept])
    assert_array_equal(fit.is_trimmed(X), ~kept)
    assert_allclose([fit.posteriors, fit.predict_proba(X)], [softmax(logs, axis=1)] * 2, atol=1e-12)
    gaps = X[:, None] - fit.centers
    distances = np.sqrt(np.einsum("ija,jab,ijb->ij", gaps, np.linalg.inv(fit.covariances), gaps))
    assert_allclose(fit.distances(X), distances)
    assert_allclose(fit.mahalanobis, distances[np.arange(240), fit.predict(X)])

    shares = (fit.posteriors if mixture else np.eye(3)[fit.labels]) * kept[:, None]
    sizes = shares.sum(axis=0)
    scatters = [np.cov(X.T, aweights=own, bias=True) for own in shares.T]
    values, vectors = np.linalg.eigh(scatters)
    if method.restriction == "eigen":
        free, variances = values, best_clip(values, sizes, method.restr_factor)
    else:
        shapes = np.vstack(
            [best_clip(d[None], np.ones(1), method.shape_factor or 1e6) for d in values]
        )
        shapes /= np.cbrt(shapes.prod(axis=1, keepdims=True))
        volumes = best_clip((values / shapes).mean(axis=1, keepdims=True), sizes, np.cbrt(1.1))
        free, variances = values.prod(axis=1), shapes * volumes
    assert_allclose(fit.centers, shares.T @ X / sizes[:, None], atol=1e-8)
    assert_allclose(fit.weights, 1 / 3 if method.equal_weights else sizes / sizes.sum())
    assert_allclose(fit.covariances, vectors * variances[:, None] @ vectors.mT, atol=1e-6)
    assert_allclose(fit.unrestricted_factor, free.max() / free.min(), 1e-6)
    assert fit.restricted
    assert oracles.meets_restriction(method, fit)
    assert "Restriction: active" in str(fit)


@pytest.mark.filterwarnings("ignore:a cluster is empty")
def test_small_samples_against_every_partition():
    labellings = np.array([a for a in product((-1, 0, 1), repeat=7) if a.count(-1) == 1])
    labellings = labellings[[a[a >= 0][0] == 0 for a in labellings]]
    for seed in range(3):
        x = blobs(7, 2, 2, 1.5, seed)

        def log_likelihood(labels, x=x):
            parts = [x[labels == j] for j in set(labels) - {-1}]
            sizes = np.array([len(part) for part in parts])
            values = np.linalg.eigvalsh([np.cov(part.T, bias=True) for part in parts])
            cost = deviance(values, sizes, best_clip(values, sizes, 5)) / 2
            return (sizes @ np.log(sizes / 6) - cost) / 6 - np.log(2 * np.pi)

        fit = gkm.fit(gkm.TClust(2, restr_factor=5, n_trimmed=1), x)
        assert_allclose(fit.objective, max(map(log_likelihood, labellings)), 1e-9)


def test_with_c_1_and_equal_weights_it_is_trimmed_k_means():
    for x in X, blobs(240, 3, 5, 1.0):
        ours = gkm.fit(gkm.TClust(3, 0.1, 1, equal_weights=True), x)
        means = gkm.fit(gkm.GeneralizedKMeans(3, alpha=0.1), x)
        assert_array_equal(ours.labels, means.labels)
        assert_allclose(ours.centers, means.centers, atol=1e-12)
        assert_allclose(ours.covariances, [np.eye(3) * means.objective / 3] * 3, atol=1e-12)
        doubts = [gkm.selection.discriminant_factors(fit, x).factors for fit in (ours, means)]
        assert_allclose(*doubts, atol=1e-9)


def test_the_untrimmed_mixture_equals_scikit_learn_s():
    x = blobs(240, 3, 3, 3.0, seed=2) * [1, 2, 0.5]
    fit = gkm.fit(gkm.TClust(3, 0, 50, likelihood="mixture"), x)
    peer = GaussianMixture(3, tol=1e-14, reg_covar=0, max_iter=9999, n_init=5, random_state=0).fit(
        x
    )
    order = np.argsort(peer.means_[:, 0])
    assert not fit.restricted
    assert_allclose(fit.objective, peer.score(x), 1e-11)
    assert_allclose(fit.covariances, peer.covariances_[order], atol=1e-5)
    assert_allclose(fit.posteriors, peer.predict_proba(x)[:, order], atol=1e-5)


@pytest.mark.parametrize("name", ["eigen", "mixture"])
def test_weights_act_as_repeated_rows(name):
    counts = np.random.default_rng(0).integers(0, 4, 240)
    counts[-1] += -counts.sum() % 20
    expected = gkm.fit(VARIANTS[name], X.repeat(counts, axis=0))
    far = np.where(counts[:, None] > 0, X, 1e200)
    for scale in 1, 1e-30:
        fit = gkm.fit(VARIANTS[name], gkm.Sample(far, counts * scale))
        assert_allclose(fit.covariances, expected.covariances, atol=1e-7)
        assert_allclose(fit.objective, expected.objective, 1e-12)


def test_units_offsets_and_huge_outliers():
    for name, scales in ("eigen", np.full(3, 1e-120)), ("determinant", np.array([1e-90, 1, 1e90])):
        expected = gkm.fit(VARIANTS[name], X)
        x = (X + 1e6) * scales
        x[:4] = [[1e300], [-1e300], [1e150], [1e300]] * np.array([1, -1, 1])
        fit = gkm.fit(VARIANTS[name], x)
        assert_array_equal(fit.labels, expected.labels)
        assert_allclose(fit.covariances / scales / scales[:, None], expected.covariances, atol=1e-8)
        assert_allclose(fit.posteriors.sum(axis=1), 1)
        assert (fit.mahalanobis[:4] > 1e50).all()
    for alpha, x in (0.05, X * 1e200), (0, np.vstack([X[1:], [1e300, 0, 0]])):
        with pytest.raises(ValueError, match="too large or too small"):
            gkm.fit(gkm.TClust(3, alpha), x)


def test_a_start_from_centres_or_a_fit_keeps_its_order():
    best = gkm.fit(VARIANTS["eigen"], X)
    turned = gkm.fit(VARIANTS["eigen"], X, init=best.centers[::-1] + 0.3)
    assert_allclose(turned.covariances, best.covariances[::-1], atol=1e-9)
    again = gkm.fit(gkm.TClust(3, restr_factor=4, max_iter=1), X, init=turned)
    assert_allclose(again.covariances, turned.covariances, atol=1e-12)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        unmoved = gkm.fit(gkm.TClust(3, max_iter=0), X, init=X[10:13])
    assert_array_equal(unmoved.centers, X[10:13])
    fits = gkm.fit_batch(VARIANTS["eigen"], [X, X + 0.1], init=turned)
    assert_allclose(fits.centers, [turned.centers, turned.centers + 0.1], atol=1e-9)


def test_an_empty_cluster_keeps_its_place_and_is_reported():
    x = np.random.default_rng(0).normal(size=(240, 3))
    with pytest.warns(RuntimeWarning, match="a cluster is empty"):
        fit = gkm.fit(gkm.TClust(3, restr_factor=1), x)
    assert fit.converged
    assert sorted(fit.weights) == [0, 0, 1]
    assert np.isfinite(fit.centers).all()
    assert oracles.meets_restriction(gkm.TClust(3, restr_factor=1), fit)


def test_a_flat_cluster_is_reported_if_nothing_bounds_its_shape():
    x = X.copy()
    x[-60:] = x[-60:] * [1, 1, 0] + 40
    with pytest.warns(RuntimeWarning, match="rows lie on a hyperplane"):
        gkm.fit(VARIANTS["determinant"], x)


def test_in_a_batch_a_bad_sample_fails_alone():
    x = np.stack([X, X[np.arange(240) % 3], X * [1, np.nan, 1], X[::-1]])
    with pytest.warns(RuntimeWarning, match="2 of 4.*NaN.*concentrated on k points"):
        fits = gkm.fit_batch(VARIANTS["eigen"], x)
    assert np.isnan(fits.covariances[1:3]).all()
    assert_allclose(fits.covariances[[0, 3]], [gkm.fit(VARIANTS["eigen"], X).covariances] * 2)
    assert_array_equal(fits.predict(X[8:11])[1], -1)
    assert fits.distances(X[:5]).shape == (4, 5, 3)


@pytest.mark.parametrize("name", ["shape", "mixture"])
def test_under_jit_and_vmap_in_float32(name):
    method = VARIANTS[name]

    def fit(x, c):
        return gkm.fit(replace(method, restr_factor=c), x)

    fits = jax.jit(jax.vmap(fit))(np.stack([X, X, X]), np.array([method.restr_factor, 2, 0.5]))
    assert fits.status.tolist() == [0, 0, gkm.Status.NOT_FINITE]
    assert_allclose(fits.covariances[0], gkm.fit(method, X).covariances, atol=2e-3)
    assert gkm.fit(method, X.astype(np.float32)).covariances.dtype == np.float32


def test_a_new_alpha_factor_or_key_compiles_nothing(compilations):
    gkm.fit(VARIANTS["eigen"], X)
    key = jax.random.key(1)
    compilations.clear()
    for options in {"alpha": 0}, {"alpha": np.float32(0.2)}, {"n_trimmed": 9}:
        gkm.fit(gkm.TClust(3, restr_factor=7.5, **options), X, key)
    assert not compilations


@pytest.mark.parametrize(("trimmed", "captured"), [(1000, False), (997, True)])
def test_a_large_sample_whose_outliers_are_just_covered_or_not(trimmed, captured):
    x = blobs(20_000, 2, 2, 60.0)
    x[:1000] = x[:1000] / 9 + 1e4
    fit = gkm.fit(gkm.TClust(2, n_trimmed=trimmed), x)
    assert (fit.centers.max() > 9e3) == captured
    assert (fit.labels < 0).sum() == trimmed


def test_many_columns():
    x = blobs(400, 17, 2, 2.0)
    x[:20] *= 9
    fits = gkm.fit_batch(gkm.TClust(2, restr_factor=3), [x, x])
    fit = jax.tree.map(lambda a: a[1], fits)
    assert_array_equal(fit.labels < 0, np.arange(400) < 20)
    assert_allclose(fit.objective, oracles.log_densities(fit, x[20:]).max(axis=1).mean())
    assert oracles.meets_restriction(gkm.TClust(2, restr_factor=3), fit)
