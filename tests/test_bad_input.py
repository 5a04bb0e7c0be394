"""Every refusal names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from models import MEANS, MEDOIDS, centers, normals, spherical, training_error

import jaxgkm as gkm
from jaxgkm import analytic, penalties

F, PLANE, KEY = normals(), spherical(2), jax.random.key(0)
ROWS, GROUPS = np.random.default_rng(0).normal(size=(30, 2)), np.arange(30) % 2
LABELLED = gkm.Sample(ROWS, groups=GROUPS)


def study(scenario, n=100, method=MEANS, **options):
    return gkm.simulate({"m": method}, {"s": scenario}, n, 10, KEY, **options)


INVALID = {
    r"data must be finite.*data\[1\] is nan": lambda: gkm.fit(MEANS, [1, np.nan, 3]),
    r"data\[0\] is inf": lambda: gkm.fit(MEANS, [np.inf, 1, 3]),
    r"data\[2\] is nan": lambda: gkm.fit(MEANS, np.ma.array([1, 2, 3], mask=[0, 0, 1])),
    "missing|NaN": lambda: gkm.fit(MEANS, pd.Series([1, 2, pd.NA], dtype=object)),
    "real numbers": lambda: gkm.fit(MEANS, ["1", "2"]),
    "not complex": lambda: gkm.fit(MEANS, [1j, 2]),
    "data is empty": lambda: gkm.fit(MEANS, []),
    "fewer distinct values": lambda: gkm.fit(MEDOIDS, [2, 2, 2]),
    "n = 1 rows": lambda: gkm.fit(MEANS, [2]),
    "weight 0": lambda: gkm.fit(MEANS, gkm.Sample([1, 1, 5], [1, 1, 0])),
    r"shape \(R, n\)": lambda: gkm.fit_batch(MEANS, np.ones(5)),
    "method must be": lambda: gkm.fit(F, MEANS),
    "scale must be positive, but is -1": lambda: gkm.Normal(0, -1),
    "loc must be finite": lambda: gkm.StudentT(3, np.nan),
    "df must be positive": lambda: gkm.StudentT(0),
    "sdlog must be positive": lambda: gkm.LogNormal(0, 0),
    "delta must be positive": lambda: penalties.Huber(-1),
    "weights must be non-negative": lambda: gkm.Mixture(F.components, [1.5, -0.5]),
    "sum of weights must be 1": lambda: gkm.Mixture(F.components, [1, 1]),
    "each of the 2 components": lambda: gkm.Mixture(F.components, [1]),
    r"weights\[0\] is -1": lambda: gkm.Sample([1, 2], [-1, 1]),
    "weights are all 0": lambda: gkm.Sample([1, 2], [0, 0]),
    "groups must be a whole number": lambda: gkm.Sample([1, 2], groups=[0.5, 1]),
    r"eps must be in \[0, 1\]": lambda: gkm.contaminate(F, 1.0, 1.5),
    "x must be finite": lambda: gkm.contaminate(F, np.inf, 0.1),
    "group 2 does not exist": lambda: gkm.contaminate(F, 1.0, 0.1, group=2),
    "group -1 does not exist": lambda: gkm.influence(centers(MEANS), F, 1.0, group=-1),
    r"q must be in \[0, 1\]": lambda: F.quantile(1.1),
    "point masses": lambda: gkm.contaminate(F, 1.0, 0.1).pdf(0.0),
    "no finite mean": lambda: gkm.fit(MEANS, gkm.StudentT(2)),
    "objective.*no finite mean": lambda: gkm.objective(MEDOIDS, [0, 1], gkm.StudentT(1)),
    "expectation.*no finite mean": lambda: gkm.StudentT(1).expect(lambda x: x),
    "non-decreasing": lambda: gkm.fit(gkm.GeneralizedKMeans(2, jnp.sin), F),
    "continuous": lambda: gkm.fit(gkm.GeneralizedKMeans(2, lambda r: r + (r > 1)), F),
    "cannot fit.*fewer distinct": lambda: gkm.fit(MEANS, gkm.contaminate(F, 3.0, 1.0)),
    "at most 200,000,000 rows": lambda: study(gkm.Scenario(F), n=10**11),
    "penalty must be a function": lambda: gkm.GeneralizedKMeans(2, penalties.Absolute),
    "k = 2 centres": lambda: gkm.objective(MEANS, [0, 1, 2], F),
    "belongs to no group": lambda: gkm.influence(training_error(MEANS), F, 1.0),
    "rows in no group": lambda: gkm.error_rate([0, 1], gkm.Sample([0, 1])),
    "in order with 3 groups": lambda: gkm.error_rate([0, 1], gkm.Sample([0, 1], groups=[1, 2])),
    "match must be": lambda: gkm.error_rate([0, 1], F, match="nearest"),
    "group 5 does not exist": lambda: gkm.error_rate(gkm.rules.Cutoffs(0, [0, 5]), F),
    "not both": lambda: gkm.GeneralizedKMeans(2, alpha=0.1, n_trimmed=3),
    "increasing order": lambda: gkm.rules.Cutoffs([1, 0]),
    "order must be 1 or 2": lambda: gkm.influence(centers(MEANS), F, 1.0, order=3),
    "no finite derivative": lambda: gkm.influence(lambda G: G.expect(jnp.log), gkm.LogNormal(), -1),
    "first weight must be 1/2": lambda: analytic.optimal_cutoff(normals(0.3)),
    "formula gives 1 numbers": lambda: gkm.check_influence(centers(MEANS), np.sin, F, [1.0]),
    "there is no outlier": lambda: gkm.Scenario(F, eps=0.1),
    "design must be": lambda: gkm.Scenario(F, design="paired"),
    "which has only 50": lambda: study(gkm.Scenario(F, 4.0, 0.6, design="fixed")),
    "rounds to no outlier": lambda: study(gkm.Scenario(F, 4.0, 0.001, design="fixed")),
    "must be a Scenario": lambda: study(F),
    "dtype must be": lambda: study(gkm.Scenario(F), dtype=int),
    "must be one number": lambda: study(gkm.Scenario(F), statistics={"t": lambda f, _: f.centers}),
    r"components\[1\] has p = 3": lambda: gkm.Mixture([gkm.Normal([0, 0]), gkm.Normal([0, 0, 0])]),
    "loc has p = 3, cov has p = 2": lambda: gkm.Normal([0, 0, 0], cov=np.eye(2)),
    "one point in the dimension of F, p = 2": lambda: gkm.contaminate(PLANE, 1.0, 0.1),
    "F has p = 2, x has p = 1": lambda: gkm.contaminate(PLANE, F, 0.1),
    r"x has shape \(4, 3\), but the dimension is p = 2": lambda: gkm.influence(
        centers(MEANS), PLANE, np.ones((4, 3))
    ),
    r"init has shape \(2, 2\), but the dimension is p = 1": lambda: gkm.fit(
        MEANS, F, init=np.eye(2)
    ),
    "rule has p = 1, F has p = 2": lambda: gkm.error_rate([0, 1], PLANE),
    "last axis must have length p = 2": lambda: PLANE.pdf([1, 2, 3]),
    "cdf needs a distribution on the line": lambda: PLANE.cdf(0),
    "breaks must be Cells": lambda: PLANE.expect(jnp.sum, [0.0]),
    "cov must be positive definite, but its least eigenvalue is -1": lambda: gkm.Normal(
        [0, 0], cov=[[1, 2], [2, 1]]
    ),
    "shape must be positive definite": lambda: gkm.StudentT(3, [0, 0], shape=np.ones((2, 2))),
    "not symmetric": lambda: gkm.Normal([0, 0], cov=[[1, 0.5], [0, 1]]),
    "scale or cov, not both": lambda: gkm.Normal([0, 0], 2, cov=np.eye(2)),
    "give a matrix cov=": lambda: gkm.Normal([0, 0], [1, 2]),
    "cannot be normalised in p = 2": lambda: gkm.Spherical(lambda q: 1 / (1 + q), [0, 0]),
    "cannot be normalised in p = 1": lambda: gkm.Spherical(lambda q: 1 - q),
    "cannot be normalised in p = 3": lambda: gkm.Spherical(lambda q: 0 * q, [0, 0, 0]),
    r"alpha must be in \[0, 1\), but is 1": lambda: gkm.GeneralizedKMeans(2, alpha=1),
    r"alpha must be in \[0, 1\), but is -0.1": lambda: gkm.GeneralizedKMeans(2, alpha=-0.1),
    "n_trimmed counts the rows": lambda: gkm.fit(gkm.GeneralizedKMeans(2, n_trimmed=3), F),
    "cannot fit.*no finite mean": lambda: gkm.fit(
        MEANS, gkm.StudentT(2, [0, 0], shape=np.diag([1, 4]))
    ),
    "trimming 2 of 4 rows leaves fewer than k = 3; lower alpha": lambda: gkm.fit(
        gkm.GeneralizedKMeans(3, alpha=0.5), np.eye(4)
    ),
    "less than the total weight": lambda: gkm.fit(
        gkm.GeneralizedKMeans(1, n_trimmed=3), gkm.Sample([0, 1], [1, 2])
    ),
    "cannot fit: the data has fewer distinct": lambda: gkm.fit(MEDOIDS, np.full((4, 2), 0.1)),
    "cannot fit.*non-decreasing": lambda: gkm.fit(gkm.GeneralizedKMeans(2, jnp.sin), np.eye(4)),
    "too large or too small": lambda: gkm.fit(
        gkm.GeneralizedKMeans(2, penalties.Cauchy(1)), np.append(np.arange(999.0), 1e200)
    ),
    "rescale the data": lambda: gkm.fit(
        gkm.GeneralizedKMeans(2, penalties.Huber(1)), 1e-200 * np.arange(9.0)
    ),
    r"shape \(100000000, 5000\) would need about 12,005 GB.*fit a part": lambda: gkm.fit(
        MEANS, np.broadcast_to(1, (10**8, 5000))
    ),
    r"fitting x of shape \(1000000000, 500\)": lambda: gkm.fit_batch(
        MEANS, np.broadcast_to(1.0, (10**9, 500))
    ),
    "GB of memory.*lower k or n_starts": lambda: gkm.fit(
        gkm.GeneralizedKMeans(2, n_starts=10**12), np.eye(4)
    ),
    "the result would need": lambda: gkm.fit(MEANS, [0, 1]).distances(np.broadcast_to(1.0, 10**12)),
    "pass fewer points": lambda: gkm.fit(MEANS, [0, 1]).predict(np.broadcast_to(1, 10**12)),
    r"init must have shape \(2, 3\) or \(5, 2, 3\)": lambda: gkm.fit_batch(
        MEANS, np.ones((5, 9, 3)), init=np.eye(2)
    ),
    r"weights\[1\] is -1": lambda: gkm.fit_batch(MEANS, np.eye(3), weights=[1, -1, 1]),
    "F has p = 2, test has p = 1": lambda: gkm.Scenario(PLANE, test=F),
    'in order with 2 groups.*match="best"': lambda: study(
        gkm.Scenario(F), method=gkm.GeneralizedKMeans(3)
    ),
    "key must be": lambda: F.sample(0, 10),
    "restr_factor must be at least 1": lambda: gkm.TClust(2, restr_factor=0.99),
    "shape_factor must be at least 1": lambda: gkm.TClust(2, None, 2, "determinant", 0),
    'needs restriction="determinant"': lambda: gkm.TClust(2, shape_factor=3),
    "restriction must be 'eigen' or 'determinant'": lambda: gkm.TClust(2, restriction="deter"),
    r"give alpha \(0.05\) or n_trimmed": lambda: gkm.TClust(2, 0.05, n_trimmed=3),
    "too few rows: 2 of 30 are kept": lambda: gkm.fit(gkm.TClust(2, n_trimmed=28), ROWS),
    "too few rows for the dimension: 4 are kept": lambda: gkm.fit(
        gkm.TClust(2, restriction="determinant"), ROWS[:4]
    ),
    "lie on a hyperplane; drop": lambda: gkm.fit(
        gkm.TClust(2, restriction="determinant"), ROWS[:, [0, 0]]
    ),
    r"keep must be in \[0.5, 1\]": lambda: gkm.MCD(keep=0.25),
    "h is 31, but there are only 30": lambda: gkm.fit(gkm.MCD(31), ROWS),
    "needs rows from two groups": lambda: gkm.fit(gkm.FisherLDA(), ROWS),
    "group 1 has no rows": lambda: gkm.fit(gkm.Logistic(), gkm.Sample(ROWS, groups=2 * GROUPS)),
    "group 0 has no rows": lambda: gkm.fit(gkm.FisherLDA(), gkm.Sample(ROWS, GROUPS, GROUPS)),
    "a group for every row": lambda: gkm.fit(gkm.Logistic(), gkm.Sample(ROWS, None, GROUPS - 1)),
    "sum of the priors must be 1": lambda: gkm.FisherLDA([0.5, 0.6]),
    "each of the 2 groups": lambda: gkm.fit(gkm.FisherLDA([0.5, 0.3, 0.2]), LABELLED),
    "estimator must be None or an MCD": lambda: gkm.FisherLDA(estimator="mcd"),
    "Logistic takes no init": lambda: gkm.fit(gkm.Logistic(), LABELLED, init=ROWS[:2]),
    "loss of its centres alone": lambda: gkm.objective(gkm.TClust(2), ROWS[:2], ROWS),
    r"covariances\[1\] must be positive definite": lambda: gkm.rules.Quadratic([0, 1], [1, -1]),
    "give alpha or n_trimmed": lambda: gkm.selection.likelihood_curves(ROWS, 2, 0, n_trimmed=1),
    "criteria must be 'CLACLA'": lambda: gkm.selection.information_criteria(ROWS, criteria="BIC"),
    "must be a TClust or": lambda: gkm.selection.alpha_path(gkm.MCD(), ROWS),
}

UNSUPPORTED = {
    "has no derivatives": lambda: jax.grad(lambda x: gkm.fit(gkm.TClust(2), x).objective)(ROWS),
}


@pytest.mark.parametrize("message", INVALID)
def test_invalid(message):
    with pytest.raises(ValueError, match=message):
        INVALID[message]()


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_unsupported(message):
    with pytest.raises(NotImplementedError, match=message):
        UNSUPPORTED[message]()
