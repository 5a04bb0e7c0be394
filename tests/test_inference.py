"""Standard errors, the bootstrap, smoothing, sensitivity curves and the rows' influence."""

import jax
import numpy as np
import pytest
from models import MEANS, MEDOIDS, centers, normals, spherical
from numpy.testing import assert_allclose

import jaxgkm as gkm

TRIMMED = gkm.GeneralizedKMeans(2, alpha=0.1)
KEY = jax.random.key(0)


def rows(n, p, delta, seed=0, samples=()):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*samples, n, p))
    x[..., 0] += delta * (rng.integers(2, size=(*samples, n)) - 0.5)
    return x


@pytest.mark.optimized
@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("method", [MEANS, MEDOIDS, TRIMMED], ids=["means", "medians", "trimmed"])
def test_intervals_cover(method, p):
    for delta in 2.5, 4.0:
        x = rows(1500, p, delta, samples=(1000,))
        truth = gkm.fit(
            method, normals(delta=delta) if p == 1 else spherical(p, delta=delta)
        ).centers
        errors = np.array([gkm.standard_errors(method, sample) for sample in x])
        covered = (abs(gkm.fit_batch(method, x).centers - truth) <= 1.96 * errors).mean(axis=0)
        assert (abs(covered - 0.95) <= 0.03).all(), (delta, covered)


OTHERS = {
    "TClust": (gkm.TClust(2, 0.1), lambda fit: fit.centers),
    "MCD": (gkm.MCD(keep=0.9), lambda fit: fit.covariances[0].diagonal()),
    "FisherLDA": (gkm.FisherLDA(), lambda fit: fit.coefficients[1]),
    "Logistic": (gkm.Logistic(), lambda fit: fit.coefficients[1]),
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", OTHERS)
def test_standard_errors_of_other_methods_match_the_spread_over_samples(name):
    method, statistic = OTHERS[name]
    groups = np.random.default_rng(1).integers(2, size=(400, 2000))
    x = rows(2000, 2, 0, samples=(400,))
    x[..., 0] += {"TClust": 5, "MCD": 0}.get(name, 2) * groups
    values = jax.vmap(statistic)(gkm.fit_batch(method, x, groups=groups))
    errors = [
        gkm.standard_errors(method, gkm.Sample(x[i], groups=groups[i]), statistic=statistic)
        for i in range(30)
    ]
    assert_allclose(np.mean(errors, axis=0), np.std(values, axis=0), 0.15)


def test_standard_errors_follow_units_and_weights():
    x = rows(1500, 2, 3)
    errors = gkm.standard_errors(MEANS, x)
    assert_allclose(gkm.standard_errors(MEANS, 1e-4 * x + 50), 1e-4 * errors, 1e-4)
    twice = gkm.standard_errors(MEANS, np.repeat(x[:750], 2, axis=0))
    assert_allclose(gkm.standard_errors(MEANS, gkm.Sample(x[:750], np.full(750, 2))), twice, 1e-9)
    with pytest.raises(ValueError, match="too few rows for a standard error"):
        gkm.standard_errors(MEANS, np.vstack([x[1:], [1e3, 0]]))


def test_the_bootstrap_matches_clusters_that_sorting_would_swap():
    x = rows(1500, 2, 4)[:, ::-1]
    result = gkm.bootstrap(MEANS, x, 400, KEY)
    assert_allclose(result.standard_errors(), gkm.standard_errors(MEANS, x), 0.15)
    low, high = result.interval(0.9)
    assert_allclose(high - low, 2 * 1.645 * result.standard_errors(), 0.15)
    assert (result.fits.centers.shape, result.fits.labels, result.n_failed) == (
        (400, 2, 2),
        None,
        0,
    )
    assert_allclose(gkm.bootstrap(MEANS, x, 400, KEY).values(), result.values())
    assert "400 resamples, of which 0 failed" in str(result)


def test_failed_resamples_are_counted():
    for data in [0, 0, 0, 1], gkm.Sample([0, 1], [3, 1]):
        with pytest.warns(RuntimeWarning, match="replicates failed"):
            result = gkm.bootstrap(MEANS, data, 2000)
        assert_allclose(result.n_failed / 2000, 0.75**4 + 0.25**4, atol=0.04)
        assert len(result.values()) == 2000 - result.n_failed


def test_a_smoothed_sample_has_the_influence_of_its_law():
    F, x = normals(delta=3), np.array([-3, -0.7, 2.5])
    sample = F.sample(KEY, 20_000)
    smooth = gkm.smooth(sample)
    assert_allclose(gkm.bayes_error(smooth), gkm.bayes_error(F), atol=0.005)
    assert_allclose(
        gkm.influence(centers(MEANS), smooth, x), gkm.influence(centers(MEANS), F, x), 0.05, 0.1
    )


def test_the_sensitivity_curve_is_a_refit():
    x, points = rows(99, 1, 4)[:, 0], [-1.0, 3.0, 90.0]
    refits = [gkm.fit(MEANS, np.append(x, point)).centers for point in points]
    expected = 100 * (np.array(refits) - gkm.fit(MEANS, x).centers)
    for functional in MEANS, centers(MEANS):
        assert_allclose(gkm.sensitivity_curve(functional, x, points), expected, atol=1e-9)


def test_trimming_turns_influential_outliers_into_harmless_ones():
    x = rows(1500, 2, 4)
    x[:3] = [[-9, 6], [9, -7], [3, 10]]
    plain, trimmed = (gkm.row_influence(method, x) for method in (MEANS, TRIMMED))
    assert (plain.outlying & plain.influential)[:3].all()
    assert trimmed.harmless[:3].all()
    assert plain.outlying.mean() < 0.06
    left_out = (
        gkm.fit(MEANS, x).centers
        - gkm.fit(MEANS, np.vstack([x[1:], plain.fit.centers[:1]])).centers
    )
    assert_allclose(plain.shifts[0], left_out, atol=0.002)
    x[0] = 1e3, 0
    assert gkm.row_influence(MEANS, x).influence[0] == np.inf
    assert "harmless outliers" in str(trimmed)
