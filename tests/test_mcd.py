"""MCD, against every subset, and at the normal."""

from itertools import combinations

import jax
import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgkm as gkm
from jaxgkm.methods.mcd import consistency_factor

RAW = gkm.MCD(reweight=False)
X = np.random.default_rng(0).normal(size=(120, 3))
X[:25] += 6


@pytest.mark.parametrize(("p", "h"), [(1, 7), (1, 12), (1, 4), (2, 7), (3, 9)])
def test_the_subset_is_the_best_of_all(p, h):
    x = np.random.default_rng(p).standard_t(2, size=(30, 12, p))
    x[::2, :3] *= 1e9
    subsets = x[:, list(combinations(range(12), h))]
    gaps = subsets - subsets.mean(axis=2, keepdims=True)
    fits = gkm.fit_batch(gkm.MCD(h, reweight=False), x)
    best = 2 * np.log(np.linalg.svd(gaps / h**0.5, compute_uv=False)).sum(axis=2).min(axis=1)
    assert_allclose(fits.objective, best, atol=1e-9)
    assert ((fits.labels == 0).sum(axis=1) == h).all()
    assert (fits.proven == (p == 1 and h > 6)).all()


@pytest.mark.parametrize("p", [1, 2, 9, 60])
def test_the_consistency_factor(p):
    shares = np.array([1e-6, 0.1, 0.5, 0.75, 0.999, 1 - 1e-9, 1])
    with jax.enable_x64(True):
        factors = np.asarray(jax.vmap(lambda share: consistency_factor(p, share))(shares))
    assert_allclose(factors, oracles.consistency_factor(p, shares), 1e-9)


@pytest.mark.parametrize("p", [1, 3])
def test_both_scatters_are_consistent_at_the_normal(p):
    rng = np.random.default_rng(0)
    root = np.tril(rng.normal(size=(p, p))) + 2 * np.eye(p)
    x = rng.normal(size=(200_000, p)) @ root.T
    for keep in 0.5, 0.75:
        fit, whitening = gkm.fit(gkm.MCD(keep=keep), x), np.linalg.inv(root)
        assert_allclose(whitening @ fit.raw.covariances[0] @ whitening.T, np.eye(p), atol=0.04)
        assert_allclose(whitening @ fit.covariances[0] @ whitening.T, np.eye(p), atol=0.015)
        assert_allclose(np.mean(fit.labels < 0), 0.025, atol=0.002)


def test_reweighting_by_plain_formulas():
    fit = gkm.fit(gkm.MCD(), X)
    assert (fit.raw.labels == 0).sum() == 62
    for estimate, share in (fit.raw, 62 / 120), (fit, 0.975):
        rows = X[estimate.labels == 0]
        covariance = np.cov(rows.T, bias=True) * oracles.consistency_factor(3, share)
        gaps = X - rows.mean(axis=0)
        assert_allclose(estimate.covariances[0], covariance)
        assert_allclose(estimate.mahalanobis**2, (gaps @ np.linalg.inv(covariance) * gaps).sum(1))
    assert_array_equal(fit.labels == 0, fit.raw.mahalanobis**2 <= stats.chi2.ppf(0.975, 3))
    assert (fit.labels[:25] < 0).all()
    assert_array_equal(fit.raw.is_trimmed(X), fit.raw.labels < 0)


def test_it_is_affine_equivariant():
    expected, mixing = gkm.fit(gkm.MCD(), X), np.random.default_rng(0).normal(size=(3, 3))
    for matrix in np.diag([1e-100, 1, 1e100]), mixing * [1e-9, 1, 1e9]:
        fit, back = gkm.fit(gkm.MCD(), (X + 1e5) @ matrix), np.linalg.inv(matrix)
        assert_array_equal(fit.labels, expected.labels)
        assert_allclose(back.T @ fit.covariances[0] @ back, expected.covariances[0], atol=1e-8)


def test_a_large_cluster_of_outliers_in_many_columns():
    x = np.random.default_rng(0).normal(size=(40, 300, 10))
    x[:, :120] += 8
    assert (gkm.fit_batch(RAW, x).labels[:, :120] < 0).all()


@pytest.mark.parametrize("p", [1, 2])
def test_weights_act_as_repeated_rows(p):
    rng = np.random.default_rng(0)
    x, counts = rng.standard_t(3, size=(20, 40, p)), rng.permuted([np.arange(40) % 4] * 20, axis=1)
    repeated = [rows.repeat(own, axis=0) for rows, own in zip(x, counts, strict=True)]
    for keep in 0.5, 0.7:
        expected = gkm.fit_batch(gkm.MCD(keep=keep), repeated)
        for scale in 1, 0.1:
            fits = gkm.fit_batch(gkm.MCD(keep=keep), x, weights=counts * scale)
            assert_allclose(fits.raw.covariances, expected.raw.covariances, atol=1e-10)
            assert_allclose(fits.covariances, expected.covariances, atol=1e-10)


def test_in_a_batch_a_bad_sample_fails_alone():
    plane = np.where(np.arange(120)[:, None] < 70, X @ [[1, 0, 1], [0, 1, 0.3], [0, 0, 0]], X)
    with pytest.warns(RuntimeWarning, match="2 of 3.*infinity.*hyperplane"):
        fits = gkm.fit_batch(gkm.MCD(), [plane, X, X * [1, 1, np.inf]])
    assert np.isnan(fits.centers[::2]).all()
    assert_allclose(fits.covariances[1], gkm.fit(gkm.MCD(), X).covariances)


def test_columns_that_are_collinear_but_for_float32_s_rounding():
    with pytest.raises(ValueError, match="hyperplane"):
        gkm.fit(RAW, np.float32(X[:, [0, 0, 1]] * [1, 0.3, 1] + [1000, 0, 0]))


@pytest.mark.parametrize("p", [1, 3])
def test_under_jit_vmap_and_grad(p):
    x, expected = X[:, :p], gkm.fit(gkm.MCD(keep=0.75), X[:, :p])
    fits = jax.jit(jax.vmap(lambda x, keep: gkm.fit(gkm.MCD(keep=keep), x)))(
        np.stack([x, x]), np.array([0.75, 0.2])
    )
    assert fits.status.tolist() == [0, gkm.Status.NOT_FINITE]
    assert_allclose(fits.covariances[0], expected.covariances, atol=1e-5)
    slopes = jax.grad(lambda x: gkm.fit(gkm.MCD(keep=0.75), x).centers[0, 0])(x)
    assert_allclose(slopes[:, 0], (expected.labels == 0) / np.sum(expected.labels == 0), 1e-5)
