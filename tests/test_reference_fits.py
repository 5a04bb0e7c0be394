"""Inputs that trip other libraries, with proven answers; and R's best fits to real data."""

import json
import math
import os
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxgkm as gkm
from jaxgkm.penalties import Absolute, Squared

HARD = json.loads((Path(__file__).parent / "reference/hard_inputs.json").read_text())["cases"]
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


@pytest.mark.skipif(not PEER_DATA.is_dir(), reason="JAXGKM_PEER_DATA names no folder")
def test_defaults_reach_the_best_known_fits_to_real_data():
    shares = {}
    for case in json.loads((PEER_DATA.parent / "peer_fits.json").read_text())["cases"]:
        kind, settings = case["method"], case["settings"]
        if kind not in ("kmeans", "tkmeans", "pam", "exact_1d"):
            continue
        frame = pd.read_csv(PEER_DATA / Path(case["data"]["file"]).name)[case["data"]["columns"]]
        penalty = Absolute() if kind == "pam" or settings.get("power") == 1 else Squared()
        trimmed = len(frame) - math.floor(len(frame) * (1 - settings.get("alpha", 0)))
        method = gkm.GeneralizedKMeans(settings["k"], penalty, n_trimmed=trimmed)
        best = case["result"]["objective"] / (len(frame) if kind in ("kmeans", "exact_1d") else 1)
        fits = [gkm.fit(method, frame, jax.random.key(seed)) for seed in range(20)]
        shares[case["id"]] = np.mean([fit.objective <= best * (1 + 1e-8) for fit in fits])
        assert fits[0].proven == (frame.shape[1] == 1)
    assert len(shares) == 23
    assert np.mean(list(shares.values())) >= 0.95, shares
