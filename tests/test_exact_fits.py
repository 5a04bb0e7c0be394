"""Exact optima on the line."""

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from models import MEANS, MEDOIDS, blobs
from numpy.testing import assert_allclose, assert_array_equal

import jaxgkm as gkm

both_methods = pytest.mark.parametrize("method", [MEANS, MEDOIDS], ids=["means", "medoids"])


def small_samples(n, count=40):
    rng = np.random.default_rng(n)
    while count:
        x = rng.integers(0, 5, n).astype(float) if count % 2 else rng.standard_t(2, n)
        weights = rng.integers(0, 4, n)
        if len(set(x[weights > 0])) > 1:
            count -= 1
            yield x, weights


@both_methods
@pytest.mark.parametrize("n", [2, 3, 6, 9])
def test_equals_brute_force(method, n):
    power = 2 if method is MEANS else 1
    for x, weights in small_samples(n):
        for w in None, weights:
            fit = gkm.fit(method, gkm.Sample(x, w))
            distances = abs(x[:, None] - fit.centers.T)
            assert_allclose(fit.objective, oracles.least_cost(x, power, w), atol=1e-14)
            assert_allclose(
                fit.objective, np.average(distances.min(1) ** power, weights=w), atol=1e-14
            )
            assert_allclose(distances[np.arange(n), fit.labels], distances.min(1), atol=1e-14)


@both_methods
def test_a_larger_sample_equals_the_best_split(method):
    location, power = (np.mean, 2) if method is MEANS else (np.median, 1)
    x = np.random.default_rng(0).standard_t(3, (5, 777))
    for row, centers in zip(np.sort(x), gkm.fit_batch(method, x).centers[..., 0], strict=True):
        splits = (np.split(row, [size]) for size in range(1, len(row)))
        best = min(
            splits, key=lambda parts: sum((abs(p - location(p)) ** power).sum() for p in parts)
        )
        assert_allclose(centers, [location(part) for part in best], 1e-12)


@both_methods
def test_weights_act_as_repeated_rows_at_any_scale(method):
    rng = np.random.default_rng(0)
    for x, _ in small_samples(6):
        weights = 1 + rng.multinomial(6, np.ones(6) / 6)
        expected = gkm.fit(method, np.repeat(x, weights)).centers
        for factor in 1, 0.1, 1e-200, 1e200:
            assert_allclose(
                gkm.fit(method, gkm.Sample(x, factor * weights)).centers, expected, atol=1e-13
            )


@both_methods
@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1.0), (0.0, 1e-200), (0.0, 1e150), (3.0, 0.37)])
def test_shifting_and_rescaling_carry_through(method, shift, scale):
    groups = np.array([0, 0, 1, 0, 1, 1, 0, 1, 1])
    for x, _ in small_samples(9):
        base, moved = gkm.Sample(x, groups=groups), gkm.Sample(shift + scale * x, groups=groups)
        first, second = gkm.fit(method, base), gkm.fit(method, moved)
        assert_allclose((second.centers - shift) / scale, first.centers, atol=3e-8)
        assert gkm.error_rate(second, moved) == gkm.error_rate(first, base)


@both_methods
@pytest.mark.parametrize("outlier", [-1e300, -1e17, 1e12])
def test_a_huge_outlier_costs_the_other_rows_nothing(method, outlier):
    x = np.array([0.1, 0.2, 0.6, outlier])
    location = np.mean if method is MEANS else np.median
    assert_allclose(gkm.fit(method, x).centers[:, 0], sorted([location(x[:3]), outlier]), 1e-14)


def test_values_at_the_ends_of_the_range():
    x = [1e308, -1e308, -1.7e308, 1.5e308]
    assert_allclose(gkm.fit(MEANS, x).centers[:, 0], [-1.35e308, 1.25e308])
    assert gkm.fit(MEANS, [1, 1 + 2**-52]).labels.tolist() == [0, 1]


def test_a_small_cluster_near_zero_keeps_its_digits():
    x = np.array([0.1, 0.2, 1e13, 1e13 + 1, 1e13 + 2])
    assert_allclose(gkm.fit(MEANS, x).centers[:, 0], [0.15, 1e13 + 1], 1e-14)


@both_methods
@pytest.mark.parametrize("shape", [(300, 40), (37, 5000)])
def test_fit_batch_equals_vmap_of_fit_even_in_float32(method, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    batch = gkm.fit_batch(method, x)
    assert batch.centers.dtype == batch.objective.dtype == np.float32
    routes = jax.vmap(lambda row: gkm.fit(method, row)), jax.jit(lambda x: gkm.fit_batch(method, x))
    for other in (route(x) for route in routes):
        assert_array_equal(batch.centers, other.centers)
        assert_array_equal(batch.labels, other.labels)
        assert_allclose(batch.objective, other.objective, 1e-5)


@both_methods
def test_a_bad_replicate_fails_alone(method):
    x = np.random.default_rng(0).normal(size=(5, 9))
    good = gkm.fit_batch(method, x)
    x[0, 3], x[1, 0], x[2] = np.nan, -np.inf, 4.0
    with pytest.warns(RuntimeWarning, match="3 of 5 replicates failed"):
        fit = gkm.fit_batch(method, x)
    assert fit.status.tolist() == [gkm.Status.NOT_FINITE] * 2 + [gkm.Status.TOO_FEW_VALUES, 0, 0]
    assert np.isnan(fit.centers[:3]).all()
    assert np.isnan(fit.objective[:3]).all()
    assert (fit.labels[:3] == -1).all()
    assert_array_equal(fit.centers[3:], good.centers[3:])
    assert_array_equal(fit.predict(x[4]), [[-1] * 9] * 3 + [good.predict(x[4])[3], good.labels[4]])


@both_methods
def test_gradients_reach_the_rows(method):
    x = np.array([0.3, 5.0, 0.1, 6.0, 0.9], np.float32)
    expected = [1 / 3, 0, 1 / 3, 0, 1 / 3] if method is MEANS else [1, 0, 0, 0, 0]
    assert_allclose(
        jax.jit(jax.grad(lambda x: gkm.fit(method, x).centers[0, 0]))(x), expected, 1e-6
    )


def test_a_contaminated_sample_is_a_weighted_one():
    G = gkm.contaminate(gkm.Sample([0, 1, 5, 6]), 9.0, 0.2)
    assert_allclose(gkm.fit(MEANS, G).centers[:, 0], [0.5, 20 / 3])
    assert_allclose(gkm.fit(MEDOIDS, G).centers[:, 0], [0.5, 6])


def test_data_as_people_hold_it():
    values = [3, 250, 7, 240, 5, 245]
    column = pd.Series(values, dtype="Int64")
    strided = np.repeat(np.array(values, ">f8"), 2)[::2]
    for data in values, np.array(values, np.uint8)[:, None], column, column.to_frame(), strided:
        assert_allclose(gkm.fit(MEANS, data).centers[:, 0], [5, 245])


def on_the_line(power, k, **options):
    return gkm.GeneralizedKMeans(k, (MEANS if power == 2 else MEDOIDS).penalty, **options)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_any_k_equals_brute_force(power, k):
    for x, weights in small_samples(9, 30):
        for trimmed, w in (0, None), (1, None), (3, None), (0, weights):
            least = oracles.least_cost_of_runs(x, k, power, trimmed, w)
            if least > 0:
                fit = gkm.fit(on_the_line(power, k, n_trimmed=trimmed), gkm.Sample(x, w))
                assert_allclose(
                    fit.objective * (9 - trimmed if w is None else w.sum()), least, 1e-12
                )
                assert fit.proven
                assert (fit.labels < 0).sum() == trimmed


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(
    ("n", "k", "trimmed"), [(70, 6, 0), (130, 3, 20), (300, 10, 0), (290, 4, 9)]
)
def test_the_programme_equals_one_that_tries_every_cut(power, n, k, trimmed):
    rng = np.random.default_rng(n)
    x = np.stack([rng.standard_t(2, n), rng.normal(size=n).round(1), rng.integers(0, 2 * k, n)])
    fits = gkm.fit_batch(on_the_line(power, k, n_trimmed=trimmed), x)
    least = [oracles.least_cost_by_table(row, k, power, trimmed) for row in x]
    assert_allclose(fits.objective * (n - trimmed), least, 1e-12)
    assert fits.proven.all()


@pytest.mark.parametrize("power", [1, 2])
def test_repeated_rows_equal_weights_in_a_large_sample(power):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=200), rng.integers(1, 200, 200)
    repeated = gkm.fit(on_the_line(power, 7), np.repeat(x, weights))
    weighted = gkm.fit(on_the_line(power, 7), gkm.Sample(x, weights))
    assert repeated.proven
    assert weighted.proven
    assert_allclose(repeated.centers, weighted.centers, 1e-12)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("trimmed", [0, 1])
def test_gaps_that_dwarf_the_clusters_cost_nothing(power, trimmed):
    rng = np.random.default_rng(0)
    for gaps in (0, 0, 1e9), (-1e13, 0, 1e7), (0, 1e5, 1e300), (-1.7e308, 0, 1e20):
        x = rng.normal(size=9) + np.repeat(gaps, [1, 4, 4] if gaps[0] else [4, 4, 1])
        fit = gkm.fit(on_the_line(power, 5, n_trimmed=trimmed), x)
        with np.errstate(all="ignore"):
            least = oracles.least_cost_of_runs(x, 5, power, trimmed)
        assert fit.proven
        assert_allclose(fit.objective * (9 - trimmed), least, 1e-6)


def test_past_its_limits_the_search_takes_over(compilations):
    x = blobs(2000, 1, 3)[:, 0]
    fits = [gkm.fit(on_the_line(2, 3, n_trimmed=86), x)]
    compilations.clear()
    fits.append(gkm.fit(on_the_line(2, 3, n_trimmed=87), x))
    assert not compilations
    assert [fit.proven for fit in fits] == [True, False]
    assert fits[1].objective <= oracles.mean_penalty(x, fits[0].centers, trimmed=87) + 1e-14

    x, weights = np.array([0, 1, 2, 10, 11, 13, 20, 25.0]), np.array([1, 1e30, 1, 1, 2, 1, 1, 3])
    fit = gkm.fit(on_the_line(2, 3), gkm.Sample(x, weights))
    assert not fit.proven
    assert_allclose(fit.centers[:, 0], [1, 11.25, 23.75])
