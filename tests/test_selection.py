"""Grids of TCLUST fits, doubtful rows and agreement."""

import numpy as np
import oracles
import pytest
from models import blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

import jaxgkm as gkm
from jaxgkm import selection

X = blobs(200, 2, 3, 6.0, seed=3)
X[:10] = np.random.default_rng(0).uniform(-40, 40, (10, 2))


def test_curves_hold_the_fits_that_they_show():
    curves = selection.likelihood_curves(X, [3, 1, 2], [0.1, 0.05], restr_factor=5)
    assert (curves.k, curves.levels) == ((1, 2, 3), (0.05, 0.1))
    for i, j in np.ndindex(3, 2):
        fit, h = curves.fit(i + 1, curves.levels[j]), (190, 180)[j]
        best = np.sort(oracles.log_densities(fit, X).max(axis=1))[-h:]
        assert_allclose([curves.log_likelihood[i, j], fit.objective * h], best.sum())
        assert_allclose(curves.least_weight[i, j], fit.weights.min())
        assert fit.posteriors.shape == (200, i + 1)
    alone = gkm.fit(gkm.TClust(3, 0.1, 5), X)
    assert_array_equal(fit.labels, alone.labels)
    assert f"{alone.objective * 180:.2f}" in str(curves)
    with pytest.raises(ValueError, match="alpha must be one of"):
        curves.fit(2, 0.2)


def test_curves_never_fall_as_k_rises_and_compile_once(compilations):
    x = np.random.default_rng(0).normal(size=(200, 2))
    selection.likelihood_curves(x, 6, 0, n_starts=1)
    compilations.clear()
    for c in 1, 3, 100:
        curves = selection.likelihood_curves(x, range(1, 7), restr_factor=c, n_starts=1)
        assert (np.diff(curves.log_likelihood, axis=0) >= 0).all()
        assert (curves.least_weight == 0).any() or c > 1
    assert not compilations


def test_a_cell_that_fails_is_nan_and_is_reported():
    x = X[10:13].repeat([70, 70, 60], axis=0)
    with pytest.warns(RuntimeWarning, match="in 1 of 3 cells.*concentrated"):
        curves = selection.likelihood_curves(x, [1, 2, 3], 0.05)
    assert np.isnan(curves.log_likelihood[:, 0]).tolist() == [False, False, True]


def test_the_criteria_by_plain_formulas(capsys):
    criteria = selection.information_criteria(X, range(1, 5), [1, 4, 16], progress=True)
    assert "48/48" in capsys.readouterr().err
    for name, (i, j) in zip(criteria.values, [(1, 1), (1, 2), (1, 0)], strict=True):
        k, c = i + 1, 4**j
        fit = criteria.fit(k, c, name)
        logs = oracles.log_densities(fit, X)[fit.labels >= 0]
        likelihood = (logsumexp if name == "MIXMIX" else np.max)(logs, axis=1).sum()
        count = 2 * k + (k - 1) + k + (2 * k - 1) * (1 - 1 / c) + 1
        assert_allclose(criteria.values[name][i, j], count * np.log(190) - 2 * likelihood)
    first, *others = criteria.shortlist(size=9)
    assert (first.k, first.restr_factor) == criteria.best()
    assert (first.k, first.stable) == (3, (1, 16))
    assert others
    for other in others:
        assert other.value >= first.value
        assert adjusted_rand_score(first.fit.labels, other.fit.labels) < 0.7
    assert "MIXCLA: least at k = 3" in str(criteria)


def test_weights_count_as_rows_in_a_criterion():
    counts = 1 + np.arange(200) % 2
    options = {"k": 3, "restr_factor": 2, "criteria": "CLACLA", "restriction": "determinant"}
    weighted, repeated = (
        selection.information_criteria(data, **options).values["CLACLA"]
        for data in (gkm.Sample(X, counts), X.repeat(counts, axis=0))
    )
    assert_allclose(weighted, repeated)


@pytest.mark.parametrize("kind", [gkm.TClust, gkm.GeneralizedKMeans])
def test_a_cluster_keeps_its_number_along_the_path(kind):
    # The clusters' order by first coordinate changes as the rows on the right are trimmed.
    x = np.random.default_rng(0).normal(size=(200, 2)) / 2 + np.repeat([[0, 0], [0.2, 30]], 100, 0)
    x[:10, 0] += 6
    path = selection.alpha_path(kind(2), x, [0.001, 0.06, 0.1])
    assert [fit.centers[0, 1] > 15 for fit in path.fits] == [True, False, False]
    assert (path.centers[:, 0, 1] > 15).all()
    assert set(path.labels[:, 100:].flat) == {0, -1}
    assert (path.labels < 0).sum(axis=1).tolist() == [0, 12, 20]
    assert_allclose(path.agreement, 1)
    assert_allclose(path.objective[2], gkm.fit(kind(2, alpha=0.1), x).objective)
    assert len(str(path).splitlines()) == 5


def test_discriminant_factors_do_not_underflow():
    x = X.copy()
    x[0] = 1e6
    fit = gkm.fit(gkm.TClust(3, 0.1, 5), x)
    logs, kept = np.sort(oracles.log_densities(fit, x)), fit.labels >= 0
    expected = np.where(kept, logs[:, -2] - logs[:, -1], logs[:, -1] - logs[kept, -1].min())
    factors, doubtful = selection.discriminant_factors(fit, x, threshold=0.3)
    assert_allclose(factors, expected)
    assert_array_equal(doubtful, expected > np.log(0.3))


def test_the_adjusted_rand_index():
    first, second, counts = np.random.default_rng(0).integers(-1, 3, (3, 90))
    second[:40], counts = first[:40], counts + 1
    assert_allclose(
        selection.adjusted_rand_index(first, second), adjusted_rand_score(first, second)
    )
    expected = adjusted_rand_score(first.repeat(counts), second.repeat(counts))
    assert_allclose(selection.adjusted_rand_index(first, second, counts), expected)
