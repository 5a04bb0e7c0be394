"""Every verb, on tiny, usual and large inputs, beside its fastest peer in Python if it has one.

Name some of the cases to run only those. The target: no warm call is a millisecond slower than its
peer. The other scripts have the peers in R, and the heavy verbs.
"""

import sys
import warnings
from functools import partial
from statistics import median

import ckmeans
import jax
import numpy as np
import numpy_study
import pandas as pd
import polars as pl
from bench_data import groups
from bench_simulate import EPS, METHODS, OUTLIER, PRIOR, F
from scipy import special
from scipy.integrate import quad
from scipy.spatial.distance import cdist
from sklearn import cluster, discriminant_analysis, linear_model, metrics, mixture
from timing import seconds

import jaxgkm as gkm

SIZES, ALLOWANCE = (37, 9_100, 91_000), 1e-3
KEY, RNG, T = jax.random.key(0), np.random.default_rng(0), gkm.StudentT(4.5)
MEANS, THREE = gkm.GeneralizedKMeans(2), gkm.GeneralizedKMeans(3, n_starts=10)
CASES = {}


def case(function):
    """From a size to our call, and the peer's or None."""
    CASES[function.__name__] = function
    return function


def rows(n, p=4):
    return groups((n, p), 3, np.float64, apart=3.0)


def labelled(n):
    y = np.arange(n) % 3
    return RNG.normal(size=(n, 4)) + np.eye(4)[y], y


def mixture_cdf(x):
    return PRIOR * special.ndtr(x + 1) + (1 - PRIOR) * special.ndtr(x - 1)


def mixture_pdf(x):
    return (
        PRIOR * np.exp(-((x + 1) ** 2) / 2) + (1 - PRIOR) * np.exp(-((x - 1) ** 2) / 2)
    ) * 0.3989


@case
def sample(n):
    return partial(F.sample, KEY, n), lambda: RNG.normal(size=n) + 2 * (RNG.random(n) > PRIOR) - 1


@case
def sample_t(n):
    return partial(T.sample, KEY, n), partial(RNG.standard_t, 4.5, n)


@case
def sample_in_space(n):
    means = np.eye(4)[:2]
    G = gkm.Mixture([gkm.Normal(mean) for mean in means])
    return partial(
        G.sample, KEY, n
    ), lambda: RNG.normal(size=(n, 4)) + means[RNG.integers(2, size=n)]


@case
def pdf(n):
    x = RNG.normal(size=n)
    return partial(F.pdf, x), partial(mixture_pdf, x)


@case
def cdf(n):
    x = RNG.normal(size=n)
    return partial(F.cdf, x), partial(mixture_cdf, x)


@case
def cdf_t(n):
    x = RNG.normal(size=n)
    return partial(T.cdf, x), partial(special.stdtr, 4.5, x)


@case
def cdf_of_rows(n):
    x = RNG.normal(size=n)
    return partial(gkm.Sample(x).cdf, x), lambda: np.searchsorted(np.sort(x), x, "right") / n


@case
def quantile(n):
    q = RNG.random(n)
    return partial(gkm.Normal(1, 2).quantile, q), lambda: 1 + 2 * special.ndtri(q)


@case
def quantile_t(n):
    q = RNG.random(n)
    return partial(T.quantile, q), partial(special.stdtrit, 4.5, q)


@case
def quantile_of_mixture(n):
    from scipy.optimize.elementwise import find_root

    q = RNG.random(n)
    return partial(F.quantile, q), lambda: find_root(
        lambda x, q: mixture_cdf(x) - q, (-9, 9), args=(q,)
    )


@case
def quantile_of_rows(n):
    x, q = RNG.normal(size=n), [0.1, 0.5, 0.9]
    return partial(gkm.Sample(x).quantile, q), partial(np.quantile, x, q, method="inverted_cdf")


@case
def expect(n):
    return partial(F.expect, lambda x: x**4), lambda: quad(lambda x: x**4 * mixture_pdf(x), -12, 12)


@case
def fit_on_the_line(n):
    x = RNG.normal(size=n)
    return partial(gkm.fit, MEANS, x), partial(ckmeans.ckmeans, x, 2)


def k_means(n, ours, hold=np.asarray):
    x = hold(rows(n))
    return partial(ours, x), partial(cluster.KMeans(3, n_init=10).fit, x)


@case
def fit(n):
    return k_means(n, partial(gkm.fit, THREE))


@case
def fit_pandas(n):
    return k_means(n, partial(gkm.fit, THREE), pd.DataFrame)


@case
def fit_polars(n):
    return k_means(n, partial(gkm.fit, THREE), pl.DataFrame)


@case
def fit_wrapper(n):
    return k_means(n, gkm.sklearn.GeneralizedKMeans(3, n_init=10).fit)


@case
def fit_under_jit(n):
    jitted = jax.jit(partial(gkm.fit, THREE))
    return k_means(n, lambda x: jax.block_until_ready(jitted(x)), np.float32)


@case
def fisher(n):
    x, y = labelled(n)
    peer = discriminant_analysis.LinearDiscriminantAnalysis("lsqr")
    return partial(gkm.sklearn.FisherLDA().fit, x, y), partial(peer.fit, x, y)


@case
def logistic(n):
    x, y = labelled(n)
    peer = linear_model.LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-8)
    return partial(gkm.fit, gkm.Logistic(), gkm.Sample(x, groups=y)), partial(peer.fit, x, y)


@case
def predict(n):
    x = rows(n)
    return partial(gkm.fit(THREE, x).predict, x), partial(cluster.KMeans(3).fit(x).predict, x)


@case
def distances(n):
    found = gkm.fit(THREE, x := rows(n))
    return partial(found.distances, x), partial(cdist, x, found.centers)


@case
def predict_proba(n):
    x, few = rows(n), rows(37)
    peer = mixture.GaussianMixture(3).fit(few)
    return partial(gkm.fit(gkm.TClust(3), few).predict_proba, x), partial(peer.predict_proba, x)


@case
def objective(n):
    peer = cluster.KMeans(3).fit(x := rows(n))
    return partial(gkm.objective, THREE, peer.cluster_centers_, x), partial(peer.score, x)


@case
def error_rate_on_the_line(n):
    G = F.sample(KEY, n)

    def peer():
        order = np.argsort([np.median(G.x[G.groups == group]) for group in (0, 1)])
        return np.mean((G.x > 0) != (G.groups == order[1]))

    return partial(gkm.error_rate, [-1.0, 1.0], G), peer


@case
def error_rate(n):
    (x, y), centers = labelled(n), np.eye(4)[:3]

    def peer():
        return np.bincount(3 * y + cdist(x, centers, "sqeuclidean").argmin(axis=1))

    return partial(gkm.error_rate, centers, gkm.Sample(x, groups=y)), peer


@case
def error_rates_of_a_batch(n):
    fits = gkm.fit_batch(MEANS, RNG.normal(size=(n, 9)))
    return partial(gkm.error_rate, fits, F), lambda: mixture_cdf(fits.centers.mean(axis=1))


@case
def adjusted_rand_index(n):
    a, b = RNG.integers(4, size=(2, n))
    return partial(gkm.selection.adjusted_rand_index, a, b), partial(
        metrics.adjusted_rand_score, a, b
    )


@case
def simulate(n):
    ours = partial(gkm.simulate, METHODS, {"": gkm.Scenario(F, OUTLIER, EPS)}, 70, n, KEY)
    return ours, partial(numpy_study.study, PRIOR, OUTLIER, EPS, "iid", 70, n, 0, np.float64)


@case
def bootstrap(n):
    x = RNG.normal(size=70)

    def peer():
        return [ckmeans.ckmeans(row, 2) for row in RNG.choice(x, (n, 70))]

    return partial(gkm.bootstrap, MEANS, x, n), peer


@case
def sensitivity_curve(n):
    x, points = RNG.normal(size=n), np.linspace(-4, 4, 30)

    def peer():
        return [ckmeans.ckmeans(np.append(x, point), 2) for point in points]

    return partial(gkm.sensitivity_curve, MEANS, x, points), peer


@case
def standard_errors(n):
    return partial(gkm.standard_errors, THREE, rows(n)), None


@case
def row_influence(n):
    return partial(gkm.row_influence, THREE, rows(n)), None


@case
def smooth(n):
    return partial(gkm.smooth, gkm.Sample(RNG.normal(size=n))), None


@case
def influence(n):
    def error(G):
        return gkm.error_rate(gkm.fit(MEANS, G), F)

    return partial(gkm.influence, error, F, RNG.normal(size=n)), None


def run(name):
    cells, met = [], True
    for n in SIZES:
        ours, peer = CASES[name](n)
        first = seconds(ours)
        calls = [ours, ours] + [peer, peer] * bool(peer)
        times = [
            median(column)
            for column in zip(*([*map(seconds, calls)] for _ in range(5)), strict=True)
        ]
        slow = bool(peer) and times[1] > times[3] + ALLOWANCE
        ratio = f"{times[3] / times[1]:5.2f}×{'!' * slow:1s}" if peer else " " * 7
        cells.append(f"{first:4.1f} s {1e3 * times[1]:7.2f} ms {ratio}")
        met &= not slow
    print(f"{name:24s}", *cells, sep=" | ", flush=True)
    return met


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"First call, warm call and ratio, at the sizes {SIZES}; ! misses the target")
    sys.exit(not all([run(name) for name in sys.argv[1:] or CASES]))
