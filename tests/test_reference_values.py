"""Population values that were computed without autodiff (`reference/population.json`)."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from models import centers, error_on, training_error

import jaxgkm as gkm
from jaxgkm import analytic, penalties

REFERENCE = json.loads((Path(__file__).parent / "reference/population.json").read_text())
PENALTIES = {
    "squared": penalties.Squared(),
    "absolute": penalties.Absolute(),
    "huber": penalties.Huber(1.0),
    "power1.5": penalties.Power(1.5),
}
FAMILIES = {"normal": gkm.Normal, "student": gkm.StudentT, "lognormal": gkm.LogNormal}


def model(name):
    parts = [dict(part) for part in REFERENCE["models"][name]]
    weights = [part.pop("weight") for part in parts]
    return gkm.Mixture([FAMILIES[part.pop("family")](**part) for part in parts], weights)


def two_centre_cases():
    groups = defaultdict(list)
    for case in REFERENCE["cases"]:
        method = case["method"]
        on_line = not case["model"].startswith("spherical")
        asymptotic = case["quantity"] in ("asymptotic_cov", "a_loss")
        if method["name"] == "gkm" and method["k"] == 2 and on_line and not asymptotic:
            groups[method["penalty"], case["model"]].append(case)
    return groups


CASES = two_centre_cases()


def computed(case, method, F):
    """The case's quantity by every route that the library has."""
    x, group = case["x"], case["group"] and case["group"] - 1
    G = gkm.contaminate(F, x, case["eps"], group) if case["eps"] else F
    match case["quantity"]:
        case "centres":
            return [gkm.fit(method, G).centers]
        case "cutoff":
            return [gkm.fit(method, G).centers.mean()]
        case "objective":
            fit = gkm.fit(method, G)
            return [fit.objective, gkm.objective(method, fit.centers, G)]
        case "ter":
            fit = gkm.fit(method, G)
            return [gkm.error_rate(fit, F), analytic.test_error(fit.centers.mean(), F)]
        case "er":
            fit = gkm.fit(method, G)
            formula = analytic.training_error(fit.centers.mean(), F, x, case["eps"], group)
            return [gkm.error_rate(fit, G), formula]
        case "M":
            return [analytic.m_matrix(method, F)]
        case "if_centres":
            return [gkm.influence(centers(method), F, x), analytic.center_influence(method, F, x)]
        case "if_er":
            formula = analytic.training_error_influence(method, F, x, group)
            return [gkm.influence(training_error(method), F, x, group=group), formula]
        case "if_ter" | "if2_ter":
            order = 1 if case["quantity"] == "if_ter" else 2
            formula = analytic.test_error_influence(method, F, x, order)
            return [gkm.influence(error_on(F, method), F, x, order), formula]


@pytest.mark.parametrize(("penalty", "name"), CASES)
def test_two_centres_on_the_line(penalty, name):
    method, F = gkm.GeneralizedKMeans(2, PENALTIES[penalty]), model(name)
    for case in CASES[penalty, name]:
        for value in computed(case, method, F):
            np.testing.assert_allclose(
                np.ravel(value), np.ravel(case["value"]), 0, case["tolerance"], err_msg=str(case)
            )


@pytest.mark.parametrize(
    "case",
    [case for case in REFERENCE["cases"] if case["quantity"] == "bayes_error"],
    ids=lambda case: case["model"],
)
def test_bayes_error(case):
    assert abs(gkm.bayes_error(model(case["model"])) - case["value"]) <= case["tolerance"]
