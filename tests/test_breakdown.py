import numpy as np
import pytest
from models import MEANS, MEDOIDS, normals
from numpy.testing import assert_allclose

import jaxgkm as gkm
from jaxgkm import breakdown, penalties

F = normals()
ROWS = np.random.default_rng(0).normal(size=60) + np.repeat([0, 12], [45, 15])


@pytest.mark.parametrize(("method", "distance"), [(MEANS, 13.0), (MEDOIDS, 52.5)])
def test_the_jump_of_the_global_optimum(method, distance):
    found = breakdown.least_distance(method, F, 0.01)
    assert round(found, 1) == distance
    assert_allclose(breakdown.least_distance(method, F, 0.01, direction=-1), found, 1e-6)
    assert_allclose(breakdown.least_eps(method, F, found), 0.01, 1e-5)
    curves = breakdown.curves(method, F, [0.999 * found, 1.001 * found], [0.0, 0.01], group=0)
    assert_allclose(curves.bias[0], 0, atol=1e-9)
    assert curves.bias[1, 0] < 1 < 10 < curves.bias[1, 1]
    assert_allclose(curves.test_error[:, 1], [gkm.bayes_error(F), 0.5], atol=1e-6)
    assert_allclose(curves.training_error[1, 1], 0.99 * 0.5 + 0.01, atol=1e-6)


def test_trimming_holds_up_to_alpha():
    trimmed = gkm.GeneralizedKMeans(2, alpha=0.1)
    assert breakdown.least_distance(trimmed, normals(delta=5), 0.03) == np.inf
    assert 0.05 < breakdown.least_eps(trimmed, normals(delta=5), 100.0) < 0.101


def test_the_mcd_holds_until_a_remote_point_is_nearly_all_that_it_keeps():
    assert 0.45 < breakdown.least_eps(gkm.MCD(reweight=False), gkm.Normal(), 1000.0) < 0.5


@pytest.mark.parametrize(
    "penalty",
    [penalties.Squared(), penalties.Absolute(), penalties.Huber(1.0), penalties.Cauchy(1.0)],
)
def test_one_far_row_breaks_a_fit_unless_it_trims_one(penalty):
    plain, trimming = (gkm.GeneralizedKMeans(2, penalty, n_trimmed=count) for count in (0, 1))
    assert breakdown.addition(plain, ROWS) == breakdown.Breakdown(1, 1 / 61)
    assert breakdown.replacement(plain, ROWS) == breakdown.Breakdown(1, 1 / 60)
    assert breakdown.addition(trimming, ROWS).count == 2
    spoilt = np.append(ROWS, 1e9)
    assert gkm.fit(trimming, spoilt).centers.max() < 20
    assert isinstance(penalty, penalties.Cauchy) or gkm.fit(plain, spoilt).centers.max() > 1e8


def test_known_breakdown_points():
    median = gkm.GeneralizedKMeans(1, penalties.Absolute())
    assert breakdown.replacement(median, ROWS[:45]).count == 23
    assert breakdown.addition(gkm.GeneralizedKMeans(1), ROWS).count == 1
    assert breakdown.replacement(gkm.MCD(keep=0.75, reweight=False), ROWS[:45]).count == 45 - 34 + 1
    assert breakdown.addition(gkm.FisherLDA(), gkm.Sample(ROWS, groups=ROWS > 6)).count == 1
    # Outliers can win a centre from a small cluster before they outnumber the trimmed rows.
    assert breakdown.replacement(gkm.GeneralizedKMeans(2, n_trimmed=14), ROWS).count <= 8
