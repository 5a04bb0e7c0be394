"""Population values that were computed without autodiff (the files in `reference/`)."""

import json
from collections import defaultdict
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from models import centers, error_on

import jaxgkm as gkm
from jaxgkm import analytic, penalties

REFERENCE, PLANE = (
    json.loads((Path(__file__).parent / f"reference/{name}.json").read_text())
    for name in ("population", "population_plane")
)
PENALTIES = {
    "squared": penalties.Squared(),
    "absolute": penalties.Absolute(),
    "huber": penalties.Huber(1.0),
    "power1.5": penalties.Power(1.5),
}
FAMILIES = {
    "normal": gkm.Normal,
    "student": gkm.StudentT,
    "lognormal": gkm.LogNormal,
    "spherical_normal": gkm.Normal,
}


def model(name):
    parts = [dict(part) for part in REFERENCE["models"][name]]
    weights = [part.pop("weight") for part in parts]
    return gkm.Mixture([FAMILIES[part.pop("family")](**part) for part in parts], weights)


def k_means_cases():
    groups = defaultdict(list)
    for case in REFERENCE["cases"]:
        method = case["method"]
        asymptotic = case["quantity"] in ("asymptotic_cov", "a_loss")
        if method["name"] in ("gkm", "trimmed_kmeans") and not asymptotic:
            groups[method["penalty"], method["k"], method.get("alpha", 0), case["model"]].append(
                case
            )
    return groups


CASES = k_means_cases()


def first_orders(cases, method, F):
    """One functional for all that these cases ask, so that they share a program."""
    asked = {case["quantity"] for case in cases}

    def functional(G):
        fit = gkm.fit(method, G)
        laws = {"if_ter": F, "if_er": G}
        errors = {name: gkm.error_rate(fit, law) for name, law in laws.items() if name in asked}
        return {"if_centres": fit.centers, "if_radius": fit.radius, **errors}

    # Only a training error needs the point to have a group.
    usual = 0 if "if_er" in asked else None
    return lambda x, group: gkm.influence(functional, F, x, group=group or usual)


def computed(case, method, F, first_order):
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
        case "ter" if F.dimension > 1:
            return [gkm.error_rate(gkm.fit(method, G), F, match) for match in ("order", "best")]
        case "ter":
            fit = gkm.fit(method, G)
            return [gkm.error_rate(fit, F), analytic.test_error(fit.centers.mean(), F)]
        case "er":
            fit = gkm.fit(method, G)
            formula = analytic.training_error(fit.centers.mean(), F, x, case["eps"], group)
            return [gkm.error_rate(fit, G), formula]
        case "M":
            return [analytic.m_matrix(method, F)]
        case "radius":
            return [gkm.fit(method, G).radius]
        case "kept_set":
            fit = gkm.fit(method, G)
            ends = fit.centers + fit.radius * np.array([[-1, 1]])
            return [ends if ends[0, 1] < ends[1, 0] else ends.diagonal()]
        case "if_radius":
            return [first_order(x, group)["if_radius"]]
        case "if_centres" if method.trims:
            return [first_order(x, group)["if_centres"]]
        case "if_centres":
            return [first_order(x, group)["if_centres"], analytic.center_influence(method, F, x)]
        case "if_er":
            formula = analytic.training_error_influence(method, F, x, group)
            return [first_order(x, group)["if_er"], formula]
        case "if2_ter" if F.dimension > 1 and F.weights[0] != 0.5:
            # In space the second order has a formula only under F₀.
            return [gkm.influence(error_on(F, method), F, x, 2)]
        case "if_ter":
            return [first_order(x, group)["if_ter"], analytic.test_error_influence(method, F, x)]
        case "if2_ter":
            formula = analytic.test_error_influence(method, F, x, 2)
            return [gkm.influence(error_on(F, method), F, x, 2), formula]


@pytest.mark.parametrize(("penalty", "k", "alpha", "name"), CASES)
def test_k_means(penalty, k, alpha, name):
    method, F = gkm.GeneralizedKMeans(k, PENALTIES[penalty], alpha), model(name)
    cases = CASES[penalty, k, alpha, name]
    first_order = first_orders(cases, method, F)
    for case in cases:
        for value in computed(case, method, F, first_order):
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


@pytest.mark.parametrize(
    "case",
    [case for case in PLANE["cases"] if case["method"]["name"] == "gkm"],
    ids=lambda case: case["id"],
)
def test_cells_with_corners(case):
    def component(part, scale):
        loc, matrix = scale * np.array(part["loc"]), scale**2 * np.array(part["cov"])
        if part["family"] == "normal":
            return gkm.Normal(loc, cov=matrix)
        return gkm.StudentT(part["df"], loc, shape=matrix)

    settings, weights = case["method"], [part["weight"] for part in case["components"]]
    for scale in 1, 1e-3, 1e3:
        F = gkm.Mixture([component(part, scale) for part in case["components"]], weights)
        penalty = PENALTIES.get(
            settings["penalty"], lambda r, s=scale: jnp.sqrt(1 + (r / s) ** 2) - 1
        )
        method = gkm.GeneralizedKMeans(settings["k"], penalty, settings["alpha"])
        np.testing.assert_allclose(gkm.fit(method, F).centers / scale, case["centres"], 0, 1e-8)
        for order, name in (1, "if_centres"), (2, "if2_centres"):
            value = gkm.influence(centers(method), F, scale * np.array(case["x"]), order)
            np.testing.assert_allclose(value / scale, case[name], 0, 1e-5)
