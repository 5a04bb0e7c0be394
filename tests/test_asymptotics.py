"""Covariances, losses, efficiencies and gross-error sensitivity; and tuning by them."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import losses
import numpy as np
import pytest
from models import MEANS, MEDOIDS, centers, error_on, normals, spherical
from numpy.testing import assert_allclose
from test_normal_laws import by_differences
from test_reference_values import PENALTIES, REFERENCE, model

import jaxgkm as gkm
from jaxgkm import analytic, penalties, tuning

SUPERVISED = {
    "lda_known_priors": gkm.FisherLDA([0.5, 0.5]),
    "lda_estimated_priors": gkm.FisherLDA(),
    "logistic": gkm.Logistic(),
}


def method_of(settings):
    if settings["name"] in SUPERVISED:
        return SUPERVISED[settings["name"]]
    return gkm.GeneralizedKMeans(settings["k"], PENALTIES[settings["penalty"]])


CASES = defaultdict(list)
for case in REFERENCE["cases"]:
    if case["quantity"] in ("asymptotic_cov", "a_loss", "arce"):
        CASES[case["method"].get("penalty", case["method"]["name"])].append(case)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_values(name):
    for case in CASES[name]:
        F, settings = model(case["model"]), case["method"]
        if name == "arce":
            value = gkm.arce(method_of(settings["candidate"]), method_of(settings["reference"]), F)
        elif case["quantity"] == "a_loss":
            value = gkm.asymptotic_loss(method_of(settings), F)
        else:
            value = gkm.asymptotic_covariance(method_of(settings), F)
        assert_allclose(value, case["value"], 0, case["tolerance"], err_msg=case)


@pytest.mark.parametrize("method", [MEDOIDS, *SUPERVISED.values()])
def test_the_closed_forms_at_another_scale(method):
    for F in (
        normals(delta=5, sigma=2, shift=7),
        gkm.Mixture([gkm.Normal([1, 2], 0.3), gkm.Normal([1.5, 1.4], 0.3)]),
    ):
        assert_allclose(gkm.asymptotic_loss(method, F), analytic.asymptotic_loss(method, F), 1e-7)


@pytest.mark.optimized
@pytest.mark.parametrize("name", losses.SIMULATED)
def test_simulated_losses_agree_with_the_formulas(name):
    method, F = losses.SIMULATED[name], spherical(3)
    mean, se = losses.simulated(method, F, n=2000, replicates=3000, seed=0)
    assert abs(mean - gkm.asymptotic_loss(method, F)) < 4 * se < 0.05


@pytest.mark.parametrize(
    "method",
    [
        gkm.GeneralizedKMeans(2, alpha=0.1),
        gkm.TClust(2, 0.1),
        gkm.FisherLDA(estimator=gkm.MCD(keep=0.75)),
    ],
)
def test_the_loss_is_half_the_mean_of_the_second_order_influence(method):
    F, x = normals(delta=4), np.linspace(-10, 10, 400_001)[:-1] + 2.5e-5
    groups = (
        [(g, F.components[g].pdf(x) / 2) for g in (0, 1)]
        if method.supervised
        else [(None, F.pdf(x))]
    )
    mean = sum(gkm.influence(error_on(F, method), F, x, 2, g) @ f * 5e-5 for g, f in groups)
    assert_allclose(gkm.asymptotic_loss(method, F), mean / 2, 2e-4)


@pytest.mark.parametrize("method", [gkm.FisherLDA(), gkm.Logistic()])
def test_a_supervised_rule_has_both_orders_on_three_unlike_groups(method):
    parts = (
        gkm.Normal([0, 0]),
        gkm.Normal([2, 0.5], cov=[[2, 0.4], [0.4, 1]]),
        gkm.Normal([0, 3], 0.7),
    )
    F, x = gkm.Mixture(parts, [0.5, 0.3, 0.2]), [0.5, 1.2]

    def functional(G):
        fit = gkm.fit(method, G)
        return jnp.concatenate([fit.coefficients.ravel(), fit.intercepts, fit.centers.ravel()])

    for order, expected in enumerate(by_differences(functional, F, x, group=1), 1):
        assert_allclose(
            gkm.influence(functional, F, x, order, 1), expected, 0, abs(expected).max() * 1e-5
        )
    rows = gkm.fit(method, F.sample(jax.random.key(0), 200_000))
    assert_allclose(gkm.fit(method, F).coefficients, rows.coefficients, atol=0.05)
    with pytest.raises(ValueError, match="the contamination has none"):
        gkm.influence(functional, F, x)


def test_what_has_no_limit():
    heavy = gkm.Mixture([gkm.StudentT(3, -2), gkm.StudentT(3, 2)])
    cubic = gkm.GeneralizedKMeans(1, penalties.Power(2.6))
    for message, call in {
        "not optimal": lambda: gkm.asymptotic_loss(MEANS, normals(0.499)),
        "rule of FisherLDA is not optimal": lambda: gkm.arce(
            gkm.FisherLDA([0.4, 0.6]), MEANS, normals()
        ),
        "infinite variance": lambda: gkm.asymptotic_covariance(cubic, gkm.StudentT(3)),
        "has infinite variance": lambda: gkm.asymptotic_covariance(
            gkm.FisherLDA(), heavy, lambda fit: fit.covariances
        ),
        "M is singular": lambda: gkm.asymptotic_covariance(MEANS, spherical(2, delta=0)),
        "use standard_errors": lambda: gkm.asymptotic_covariance(MEANS, gkm.Sample([1, 2, 3])),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    # The groups' means need only two moments.
    assert_allclose(gkm.asymptotic_covariance(gkm.FisherLDA(), heavy), 6 * np.eye(2), atol=1e-8)


def test_gross_error_sensitivity():
    F, trimmed = normals(delta=3), gkm.GeneralizedKMeans(2, alpha=0.1)
    assert gkm.gross_error_sensitivity(MEANS, F) == np.inf
    for method in MEDOIDS, trimmed:
        curve = gkm.influence(centers(method), F, np.linspace(-5, 5, 1_000_000))
        assert_allclose(
            gkm.gross_error_sensitivity(method, F), np.linalg.norm(curve, axis=1).max(), 2e-5
        )
    # The spatial median of N(0, I) in the plane has IF(x) = 2 √(2/π) x/|x|.
    median = gkm.GeneralizedKMeans(1, penalties.Absolute())
    assert_allclose(
        gkm.gross_error_sensitivity(median, gkm.Normal([0, 0])), (8 / np.pi) ** 0.5, 1e-7
    )


def test_a_curve_over_delta_compiles_once(compilations):
    gkm.arce(MEDOIDS, MEANS, normals())
    compilations.clear()
    curve = [gkm.arce(MEDOIDS, MEANS, normals(delta=delta)) for delta in np.linspace(0.5, 6, 50)]
    assert not compilations
    assert 0.5 < min(curve) < max(curve) < 0.8


def huber(delta):
    return gkm.GeneralizedKMeans(2, penalties.Huber(delta))


@pytest.mark.parametrize("p", [1, 5])
def test_a_tuned_huber_meets_its_target(p):
    F = normals(delta=3) if p == 1 else spherical(p)
    tuned = tuning.for_efficiency(huber, 0.7, F, 0.97)
    assert_allclose(gkm.arce(huber(tuned.parameters), MEANS, F), 0.97, atol=1e-6)
    with jax.enable_x64(True):
        gradient = jax.grad(lambda delta: gkm.arce(huber(delta), MEANS, F))(1.2)
    above, below = (gkm.arce(huber(1.2 + step), MEANS, F) for step in (1e-4, -1e-4))
    assert_allclose(gradient, (above - below) / 2e-4, 1e-5)


def test_a_target_out_of_reach():
    with pytest.raises(ValueError, match="out of reach"):
        tuning.for_efficiency(huber, 1.0, normals(delta=3), 1.2)


def test_tuning_a_users_penalty_for_the_least_error():
    def family(own):
        return gkm.GeneralizedKMeans(2, lambda r: r ** own["power"])

    F = normals(0.35, 3)
    G = gkm.contaminate(F, -6.0, 0.01)
    tuned = tuning.for_least_error(family, {"power": 1.5}, G)
    errors = [
        error_on(F, family({"power": tuned.parameters["power"] * s}))(G) for s in (0.97, 1, 1.03)
    ]
    assert_allclose(tuned.value, errors[1])
    assert errors[1] == min(errors)
