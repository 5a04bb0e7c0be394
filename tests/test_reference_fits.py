"""Inputs that trip other libraries, with proven answers; and R's best fits to real data."""

import json
import math
import os
from fractions import Fraction
from functools import partial
from pathlib import Path

import jax
import numpy as np
import oracles
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxgkm as gkm
from jaxgkm.penalties import Absolute, Squared

pytestmark = pytest.mark.optimized

HARD = json.loads((Path(__file__).parent / "reference/hard_inputs.json").read_text())["cases"]
NORMALS = [case for case in HARD if case["method"] in ("tclust", "mcd")]
HARD = [case for case in HARD if case["method"] in ("kmeans", "kmedians", "trimmed_kmeans")]
# The data is under the GPL, and so is not in this repository.
PEER_DATA = Path(os.environ.get("JAXGKM_PEER_DATA", "unset"))
# What each refusal must say. Of the cases that may be refused, these alone are.
CAUSES = {
    "nan": "nan",
    "inf": "inf",
    "k_exceeds_n": "fewer distinct values than k",
    "fewer_distinct_than_k": "fewer distinct values than k",
    "invalid_weights": "weights",
    "trim_alpha_invalid": "alpha must be|leaves fewer than k",
    "tclust_unbounded": "concentrated on k points",
    "tclust_invalid_bound": "restr_factor must be at least 1",
    "mcd_singular_columns": "singular.*hyperplane",
    "mcd_exact_fit": "singular.*hyperplane",
    "mcd_p_exceeds_n": "too few rows for the dimension",
}


def fitted(case):
    options = {name: v for name, v in case["params"].items() if name not in ("init", "metric")}
    penalty = Absolute() if case["method"] == "kmedians" else Squared()
    x = np.array(case["X"], case["dtype"]).reshape(case["shape"])
    method = gkm.GeneralizedKMeans(penalty=penalty, **options)
    return x, gkm.fit(method, gkm.Sample(x, case["weights"]), init=case["params"].get("init"))


@pytest.mark.filterwarnings("ignore:the search did not converge")
@pytest.mark.parametrize("case", HARD, ids=lambda case: case["id"])
def test_hard_inputs(case):
    expect = case["expect"]
    if case["kind"] in CAUSES:
        assert expect["outcome"] != "result"
        with pytest.raises(ValueError, match=CAUSES[case["kind"]]):
            fitted(case)
        return
    x, fit = fitted(case)
    assert fit.converged or "max_iter" in case["params"]
    assert (fit.labels < 0).sum() == expect.get("n_trimmed", 0)
    assert len(set(fit.labels[fit.labels >= 0])) == case["params"]["k"]
    if "centers" in expect:
        gaps = abs(fit.centers[:, None] - expect["centers"])
        assert (gaps <= expect["centers_atol"]).all(axis=2).any(axis=0).all()

    def loss(row, center):
        square = sum((Fraction(a) - Fraction(b)) ** 2 for a, b in zip(row, center, strict=True))
        return math.sqrt(square) if case["method"] == "kmedians" else square

    total = mass = 0
    rows, weights = x.reshape(len(x), -1).tolist(), case["weights"] or [1] * len(x)
    for row, label, weight in zip(rows, fit.labels, map(Fraction, weights), strict=True):
        if label >= 0 and weight:
            losses = [loss(row, center) for center in fit.centers.tolist()]
            assert losses[label] == min(losses)
            total, mass = total + weight * losses[label], mass + weight
    if "objective_sum" in expect:
        for value in total, float(fit.objective) * mass:
            assert abs(value - expect["objective_sum"]) <= expect["objective_atol"]
    elif "centers" not in expect:
        assert float(fit.objective) == pytest.approx(total / mass, 1e-12)


@pytest.mark.parametrize("case", NORMALS, ids=lambda case: case["id"])
def test_hard_inputs_for_tclust_and_mcd(case):
    expect, x = case["expect"], np.reshape(case["X"], case["shape"])
    method = gkm.TClust if case["method"] == "tclust" else partial(gkm.MCD, reweight=False)
    if case["kind"] in CAUSES:
        assert expect["outcome"] == "error"
        with pytest.raises(ValueError, match=CAUSES[case["kind"]]):
            gkm.fit(method(**case["params"]), x)
        return
    fit = gkm.fit(method(**case["params"]), x)
    order = np.argsort(np.array(expect["centers"])[:, 0])
    assert (abs(fit.centers[np.argsort(order)] - expect["centers"]) <= expect["centers_atol"]).all()
    assert np.append(order, -1)[fit.labels].tolist() == expect["labels"]
    h = np.sum(fit.labels >= 0)
    if "loglik" in expect:
        assert abs(fit.objective * h - expect["loglik"]) <= expect["loglik_atol"]
    else:
        factor = oracles.consistency_factor(x.shape[1], h / len(x))
        assert_allclose(
            fit.covariances[0] / factor, expect["covariance"], expect["covariance_rtol"]
        )


with_peer_data = pytest.mark.skipif(
    not PEER_DATA.is_dir(), reason="JAXGKM_PEER_DATA names no folder"
)


def peer_cases(*kinds):
    for case in json.loads((PEER_DATA.parent / "peer_fits.json").read_text())["cases"]:
        if case["method"] in kinds:
            frame = pd.read_csv(PEER_DATA / Path(case["data"]["file"]).name)
            yield case, case["settings"], frame[case["data"]["columns"]]


def trimmed_by_r(frame, alpha):
    return len(frame) - math.floor(len(frame) * (1 - alpha))


@with_peer_data
def test_defaults_reach_the_best_known_fits_to_real_data():
    shares = {}
    for case, settings, frame in peer_cases("kmeans", "tkmeans", "pam", "exact_1d"):
        kind = case["method"]
        penalty = Absolute() if kind == "pam" or settings.get("power") == 1 else Squared()
        trimmed = trimmed_by_r(frame, settings.get("alpha", 0))
        method = gkm.GeneralizedKMeans(settings["k"], penalty, n_trimmed=trimmed)
        best = case["result"]["objective"] / (len(frame) if kind in ("kmeans", "exact_1d") else 1)
        fits = [gkm.fit(method, frame, jax.random.key(seed)) for seed in range(20)]
        shares[case["id"]] = np.mean([fit.objective <= best * (1 + 1e-8) for fit in fits])
        assert fits[0].proven == (frame.shape[1] == 1)
    assert len(shares) == 23
    assert np.mean(list(shares.values())) >= 0.95, shares


@with_peer_data
def test_tclust_and_mcd_reach_the_best_known_fits_to_real_data():
    shares, keys = {}, [jax.random.key(seed) for seed in range(20)]
    for case, settings, frame in peer_cases("tclust"):
        result, c, shape = case["result"], settings["restr.fact"], settings["cshape"]
        method = gkm.TClust(
            settings["k"],
            restr_factor=c,
            restriction="eigen" if settings["restr"] == "eigen" else "determinant",
            shape_factor=shape if shape < 1e10 else None,
            likelihood="mixture" if settings["opt"] == "MIXT" else "classification",
            equal_weights=settings["equal.weights"],
            n_trimmed=result["n_trimmed"],
        )
        gains = []
        for fit in (gkm.fit(method, frame, key) for key in keys):
            assert oracles.meets_restriction(method, fit)
            value = fit.objective * (len(frame) - result["n_trimmed"])
            gains.append((value - result["objective"]) / abs(result["objective"]))
            recorded = result.get("discriminant_factors", {"underflow": True})
            if abs(gains[-1]) < 1e-12 and not recorded["underflow"] and method.k > 1:
                factors, doubtful = gkm.selection.discriminant_factors(fit, frame)
                # R scores a trimmed copy of a row that is kept as if it were kept too.
                untied = factors < 0
                assert_allclose(factors[untied], np.array(recorded["values"])[untied], 1e-6, 1e-8)
                assert doubtful[untied].sum() == recorded["n_doubtful"]
        shares[case["id"]] = np.mean(np.array(gains) >= -1e-8)
    for case, settings, frame in peer_cases("mcd"):
        fits = [gkm.fit(gkm.MCD(keep=settings["alpha"]), frame, key) for key in keys]
        subsets = [frame[fit.raw.labels == 0] for fit in fits]
        assert {len(subset) for subset in subsets} == {settings["h"]}
        values = np.array([np.linalg.slogdet(subset.cov())[1] for subset in subsets])
        shares[case["id"]] = np.mean(values <= case["result"]["objective"] + 1e-8)
    assert len(shares) == 32
    assert np.mean(list(shares.values())) >= 0.95, shares


@with_peer_data
def test_curves_and_criteria_match_or_better_r_s():
    ((case, settings, frame),) = peer_cases("ctlcurves")
    counts = [trimmed_by_r(frame, alpha) for alpha in settings["alpha"]]
    curves = gkm.selection.likelihood_curves(
        frame, settings["k"], n_trimmed=counts, restr_factor=50
    )
    assert (curves.log_likelihood >= np.array(case["result"]["objective"]) - 1e-8).all()
    assert_allclose(curves.log_likelihood[:2], case["result"]["objective"][:2], 1e-10)

    ((case, settings, frame),) = peer_cases("tclustIC")
    grid = frame, settings["k"], settings["restr.fact"]
    criteria = gkm.selection.information_criteria(*grid, criteria="CLACLA", n_trimmed=9)
    assert (criteria.values["CLACLA"] <= np.array(case["result"]["objective"]) + 1e-8).all()
    assert_allclose(criteria.values["CLACLA"][:3], case["result"]["objective"][:3], 1e-10)


@with_peer_data
def test_fisher_s_rules_agree_with_r_s():
    ((case, settings, frame),) = peer_cases("lda")
    sample, result = gkm.Sample(frame, groups=np.array(settings["true_labels"]) - 1), case["result"]
    fit = gkm.fit(gkm.FisherLDA(), sample)
    assert (fit.labels + 1).tolist() == result["labels"]
    assert_allclose(fit.covariances[0], result["pooled_covariance"], 1e-9)
    assert_allclose(
        fit.posteriors[: len(result["posterior_first_rows"])], result["posterior_first_rows"], 1e-7
    )
    robust = gkm.fit(gkm.FisherLDA(estimator=gkm.MCD()), sample)
    recorded = [n for case, *_ in peer_cases("robust_lda") for n in case["defaults"]["n_wrong"]]
    assert np.sum(robust.labels != sample.groups) <= max(recorded)
