import jax
import numpy as np
import oracles
import pytest
from models import MEANS, normals
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgkm as gkm
from jaxgkm import rules


def test_closed_form_and_its_derivatives():
    def error(c):
        return gkm.error_rate(rules.Cutoffs(c), normals(0.3))

    assert_allclose(error(0.2), 0.3 * stats.norm.sf(1.2) + 0.7 * stats.norm.cdf(-0.8), 1e-14)
    with jax.enable_x64(True):
        assert_allclose(jax.grad(error)(0.2), oracles.derivative(error, 0.2, 1e-3), 1e-9)
        assert_allclose(
            jax.hessian(error)(0.2), oracles.derivative(jax.grad(error), 0.2, 1e-3), 1e-9
        )


def test_a_tiny_error_keeps_its_digits():
    assert_allclose(gkm.error_rate([-1, 1], normals(delta=40)), stats.norm.sf(20), 1e-12)


def test_groups_are_matched_by_their_medians_and_centres_by_position():
    reverse = gkm.Mixture([gkm.Normal(1, 1), gkm.Normal(-1, 1)], [0.7, 0.3])
    assert_allclose(gkm.error_rate([2, -1], reverse), gkm.error_rate([-1, 2], normals(0.3)))
    sample = gkm.Sample([0, 1, 2, 8, 9], weights=[1, 1, 1, 1, 4], groups=[1, 1, 0, 0, 0])
    assert gkm.error_rate(gkm.fit(MEANS, sample), sample) == 1 / 8


def test_a_sample_s_group_medians_are_midpoints():
    # The medians are 5 and 3, but the lower middle rows are 0 and 2.
    sample = gkm.Sample([0, 10, 2, 4], groups=[0, 0, 1, 1])
    assert gkm.error_rate([0, 12], sample) == 1 / 4


def test_clusters_are_not_relabelled_unless_asked():
    G = gkm.contaminate(normals(0.3), 40.0, 0.3, group=0)
    assert_allclose(gkm.error_rate(gkm.fit(MEANS, G), G), 0.7 * 0.7 + 0.3)
    assert_allclose(gkm.error_rate(gkm.fit(MEANS, G), G, match="best"), 0.7 * 0.3)


def test_best_match_with_more_groups_than_clusters():
    F = gkm.Mixture([gkm.Normal(m, 0.1) for m in (0, 10, 12)], [0.2, 0.3, 0.5])
    assert_allclose(gkm.error_rate([0, 11], F, match="best"), 0.3)


def test_a_batch_of_fits_gives_a_rate_each():
    x = np.random.default_rng(0).normal(size=(3, 9))
    expected = [gkm.error_rate(gkm.fit(MEANS, row), normals()) for row in x]
    assert_allclose(gkm.error_rate(gkm.fit_batch(MEANS, x), normals()), expected)


def test_a_point_on_the_cutoff_goes_left():
    assert_array_equal(rules.NearestCenter([2.0, 0.0]).predict([0.9, 1.0, 1.1]), [1, 1, 0])


@pytest.mark.parametrize(
    ("components", "weights", "labels"),
    [
        ([gkm.Normal(0, 1), gkm.Normal(1, 3)], [0.5, 0.5], [1, 0, 1]),
        ([gkm.StudentT(3, -1), gkm.StudentT(3, 1)], [0.3, 0.7], [1, 0, 1]),
        ([gkm.Normal(0, 1), gkm.Normal(0, 1)], [0.4, 0.6], [1]),
        ([gkm.Normal(5, 1e-3), gkm.Normal(0, 10)], [0.01, 0.99], [1, 0, 1]),
        ([gkm.Normal(3), gkm.Normal(-3), gkm.Normal(0)], [0.3, 0.3, 0.4], [1, 2, 0]),
        (
            [gkm.Mixture([gkm.Normal(-4), gkm.Normal(4)]), gkm.StudentT(2)],
            [0.5, 0.5],
            [1, 0, 1, 0, 1],
        ),
        ([gkm.LogNormal(0, 0.5, 2), gkm.LogNormal(0, 0.5)], [0.5, 0.5], [1, 0]),
    ],
)
def test_bayes_rule_has_a_cutoff_at_each_crossing(components, weights, labels):
    F = gkm.Mixture(components, weights)
    rule = gkm.bayes_rule(F)
    assert rule.labels.tolist() == labels

    def share_lost(y):
        densities = np.array(
            [
                sum(w * law.pdf(y) for w, law in oracles.scipy_parts(C, prior))
                for C, prior in zip(components, weights, strict=True)
            ]
        )
        return 1 - densities.max(axis=0) / np.maximum(densities.sum(axis=0), 1e-300)

    expected = oracles.expectation(F, share_lost, rule.cutoffs)
    assert_allclose(gkm.bayes_error(F), expected, atol=1e-9)
    assert_allclose(jax.jit(gkm.bayes_error)(F), expected, atol=1e-5)


def test_the_bayes_cutoff_and_error_are_differentiable():
    with jax.enable_x64(True):
        assert_allclose(jax.grad(lambda p: gkm.bayes_rule(normals(p)).cutoffs[0])(0.3), 0.5 / 0.21)
        bend = jax.hessian(lambda delta: gkm.bayes_error(normals(delta=delta, shift=delta)))(2.0)
    assert_allclose(bend, stats.norm.pdf(1) / 4)


def test_the_groups_of_a_sample_are_ordered_by_their_medians():
    rng = np.random.default_rng(0)
    for _ in range(100):
        groups, centers = np.arange(21) % 3, np.array([-2.0, 0.0, 2.0])
        x = rng.normal(size=21) + rng.permutation(centers)[groups] * rng.random()
        order = np.argsort([np.median(x[groups == group]) for group in range(3)])
        expected = np.mean(order[np.searchsorted([-1, 1], x)] != groups)
        assert gkm.error_rate(centers, gkm.Sample(x, groups=groups)) == pytest.approx(expected)
