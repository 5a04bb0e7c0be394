from functools import partial

import numpy as np
import pytest
from models import MEANS, MEDOIDS, centers, error_on, normals, training_error
from numpy.testing import assert_allclose

import jaxgkm as gkm
from jaxgkm import analytic

# It holds 0, the cut-off of the optimal model.
X = np.linspace(-4, 4, 17)
both_methods = pytest.mark.parametrize("method", [MEANS, MEDOIDS], ids=["means", "medoids"])


@both_methods
@pytest.mark.parametrize("F", [normals(), normals(0.2, 3.0)], ids=["optimal", "unbalanced"])
@pytest.mark.parametrize("order", [1, 2])
def test_passes_the_centres_and_the_test_error(method, F, order):
    for functional, formula in [
        (centers(method), analytic.center_influence),
        (error_on(F, method), analytic.test_error_influence),
    ]:
        report = gkm.check_influence(
            functional, partial(formula, method, F, order=order), F, X, order
        )
        assert report.passed, report
        assert report.mean_is_zero is (True if order == 1 else None)


@both_methods
@pytest.mark.parametrize("group", [0, 1])
def test_passes_the_training_error(method, group):
    for F, formula in [
        (normals(0.2, 3.0), partial(analytic.training_error_influence, method)),
        (normals(), analytic.optimal_training_error_influence),
    ]:
        check = partial(formula, F, group=group)
        report = gkm.check_influence(training_error(method), check, F, X, group=group)
        assert report.passed, report
        assert report.mean_is_zero


@both_methods
def test_proposition_1(method):
    F = normals(delta=3.0, sigma=0.5, shift=7.0)
    assert analytic.optimal_cutoff(F) == 7
    assert_allclose(gkm.fit(method, F).centers.mean(), 7)


def test_finds_the_jumps_and_forgives_points_on_them():
    F = normals(0.3)
    t = gkm.fit(MEDOIDS, F).centers[:, 0]
    jumps = [t[0], t.mean(), t[1]]
    x = np.array([*X, *jumps, t[0] + 1e-7])
    report = gkm.check_influence(
        centers(MEDOIDS), partial(analytic.center_influence, MEDOIDS, F), F, x
    )
    assert report.passed, report
    assert_allclose(report.jumps, jumps, atol=1e-9)
    assert set(jumps) <= set(report.skipped)


@pytest.mark.parametrize("scale", [1.0, 1e-8])
def test_fails_a_wrong_sign(scale):
    F = normals(0.3, 2 * scale, scale)
    report = gkm.check_influence(
        centers(MEANS), lambda x: -analytic.center_influence(MEANS, F, x), F, scale * X
    )
    assert not report
    assert not report.autodiff.passed
    assert not report.finite_eps.passed
    assert f"worst x = {report.worst_x:.6g}" in str(report)


def test_fails_a_formula_without_the_boundary_term():
    t = gkm.fit(MEANS, normals()).centers[:, 0]

    def fixed_partition(x):
        return np.stack([(x <= 0) * (x - t[0]), (x > 0) * (x - t[1])], axis=1) / 0.5

    assert not gkm.check_influence(centers(MEANS), fixed_partition, normals(), X)


def test_the_mean_catches_a_fault_between_the_points():
    def mean(G):
        return G.expect(lambda x: x)

    report = gkm.check_influence(mean, lambda x: np.minimum(x, 2), gkm.Normal(), [-1.0, 1.0])
    assert report.autodiff.passed
    assert report.mean_is_zero is False
    assert not report.passed


def test_points_at_one_bad_x():
    def formula(x):
        return analytic.center_influence(MEANS, normals(), x) + 1e-4 * (x == 1.5)[:, None, None]

    report = gkm.check_influence(centers(MEANS), formula, normals(), X)
    assert (report.passed, report.worst_x) == (False, 1.5)


def test_finite_eps_catches_what_autodiff_gets_wrong():
    def stepped(G):
        mean = G.expect(lambda x: x)
        return mean + (mean > 1e-12)

    report = gkm.check_influence(stepped, lambda x: x, gkm.Normal(), [1.0, 2.0])
    assert report.autodiff.passed
    assert not report.finite_eps.passed


def test_no_false_alarm_on_a_hidden_jump_or_at_a_remote_point():
    F = normals()
    x = [*X, gkm.fit(MEDOIDS, F).centers[0, 0] + 1e-6, 100.0]
    for method, order in (MEDOIDS, 2), (MEANS, 1):
        formula = partial(analytic.test_error_influence, method, F, order=order)
        report = gkm.check_influence(error_on(F, method), formula, F, x, order)
        assert report.passed, report
