"""TCLUST, its grids and MCD against R's `tclust` and `robustbase`, and scikit-learn.

Name some of the benchmarks to run only those. Each also checks that our objective is as good.
"""

import subprocess
import sys

import jax
import numpy as np
from r_peer import in_r
from timing import compare, seconds

import jaxgkm as gkm


def shaped(n, p, k, noise=0.08, seed=0):
    """Overlapping normal groups of unequal size and shape, in uniform noise."""
    rng = np.random.default_rng(seed)
    groups = rng.choice(k, n, p=rng.dirichlet(np.full(k, 5.0)))
    roots = np.linalg.qr(rng.normal(size=(k, p, p)))[0] * rng.uniform(0.5, 2, (k, 1, p))
    means = rng.normal(size=(k, p)) * 6 / np.sqrt(p)
    x = rng.normal(size=(n, p))
    for j in range(k):
        x[groups == j] = means[j] + x[groups == j] @ roots[j].T
    wild = rng.random(n) < noise
    x[wild] = rng.uniform(-15, 15, (wild.sum(), p))
    return x


def race(label, ours, peer, target, rounds):
    """Both return a value to maximise, from a new seed each time."""
    own, theirs = [], []
    fast = compare(label, lambda: own.append(ours()), lambda: theirs.append(peer()), target, rounds)
    gain = np.mean(own) - np.mean(theirs)
    print(f"{'':32s} our mean log-likelihood less the peer's: {gain:+.2g}", flush=True)
    return fast and gain >= -1e-6


def keys():
    return iter([jax.random.key(seed) for seed in range(20)])


def tclust():
    def run(n, p, k, **options):
        x, key, method = shaped(n, p, k), keys(), gkm.TClust(k, 0.1, **options)
        call = f"tclust(x, {k}, 0.1" + ', restr="deter"' * ("restriction" in options)
        if "likelihood" in options:
            # R's own value counts the trimmed rows too.
            call = f"""{{f <- {call}, opt="MIXT"); d <- sapply(1:f$k, function(j) f$weights[j] *
                exp(-mahalanobis(x, f$centers[, j], f$cov[, , j]) / 2) /
                sqrt(det(2 * pi * f$cov[, , j])))
                list(obj = sum(sort(log(rowSums(d)), TRUE)[1:{n * 9 // 10}]))}}$obj"""
        else:
            call += ")$obj"
        with in_r(call, x) as peer:
            return race(
                f"{n}, p {p}, k {k} " + "".join(options.values()),
                lambda: gkm.fit(method, x, next(key)).objective * (n * 9 // 10),
                peer,
                target=10,
                rounds=1 if n > 5000 else 3,
            )

    shapes = (
        *((2000, 2, 3), (2000, 3, 2), (2000, 5, 5), (2000, 7, 3), (2000, 10, 2), (2000, 10, 4)),
        *((4000, 9, 3), (7000, 5, 3), (20_000, 2, 3), (20_000, 10, 4)),
    )
    variants = {"restriction": "determinant"}, {"likelihood": "mixture"}
    return all(
        [run(*shape) for shape in shapes]
        + [run(*shape, **options) for options in variants for shape in ((2000, 2, 3), (3000, 7, 3))]
    )


GRID = """
import sys, time, numpy as np, jaxgkm as gkm
from bench_tclust import shaped
x, start = shaped(2000, {p}, 3), time.perf_counter()
values = gkm.selection.{call}
print(time.perf_counter() - start, *np.ravel(values, "F"))
"""


def grids():
    """Ours runs in a new process, and so compiles."""

    def run(name, p, call, expression):
        command = [sys.executable, "-c", GRID.format(p=p, call=call)]
        with in_r(expression, shaped(2000, p, 3)) as peer:
            theirs = []
            slow = seconds(lambda: theirs.extend(peer()))
            time, *own = map(float, subprocess.check_output(command, cwd=sys.path[0]).split())
        gains = np.array(own) - theirs
        print(
            f"{name}, p {p}: first {time:.1f} s  peer {slow:.1f} s  ratio {slow / time:.1f}"
            f"  our log-likelihood less the peer's: {gains.min():+.2g} to {gains.max():+.2g}",
            flush=True,
        )
        return slow / time >= 3 and gains.mean() >= 0

    curves = (
        "likelihood_curves(x, restr_factor=50, progress=False).log_likelihood",
        "ctlcurves(x)$obj",
    )
    criteria = (
        'information_criteria(x, progress=False).values["CLACLA"] / -2',
        "tclustIC(x)$CLACLA / -2",
    )
    return all(
        [run("curves", 2, *curves), run("curves", 7, *curves), run("criteria", 2, *criteria)]
    )


def log_likelihood(log_det, h):
    """Of the subset, but for a constant."""
    return -h / 2 * np.mean(log_det)


def mcd():
    from sklearn.covariance import MinCovDet

    def run(n, p):
        x, key, h = shaped(n, p, 1, noise=0.2), keys(), (n + p + 1) // 2

        def by_sklearn():
            fit = MinCovDet(support_fraction=(h + 0.5) / n).fit(x)
            return np.linalg.slogdet(np.cov(x[fit.raw_support_].T, bias=True).reshape(p, p))[1]

        # On the line, R's criterion is not a determinant.
        rows = f"order(abs(x - covMcd(x)$raw.center))[1:{h}]" if p == 1 else "covMcd(x)$best"
        with in_r(f"determinant(cov(x[{rows}, , drop = FALSE]))$modulus", x) as in_r_now:
            peers = {"R": lambda: in_r_now() + p * np.log(1 - 1 / h), "scikit-learn": by_sklearn}
            name = min(peers, key=lambda name: min(seconds(peers[name]) for _ in range(3)))
            return race(
                f"MCD, {n}, p {p}, {name}",
                lambda: log_likelihood(gkm.fit(gkm.MCD(), x, next(key)).objective, h),
                lambda: log_likelihood(peers[name](), h),
                target=2,
                rounds=7,
            )

    return all([run(n, p) for n in (200, 700, 2000, 20_000) for p in (1, 2, 5, 10)])


def batched_mcd():
    def run(replicates, n, p):
        x, h = np.stack([shaped(n, p, 1, 0.2, i) for i in range(replicates)]), (n + p + 1) // 2
        with in_r("apply(x, 1, function(rows) covMcd(rows)$crit)", x) as peer:
            return race(
                f"MCD, {replicates} × {n}, p {p}",
                lambda: log_likelihood(gkm.fit_batch(gkm.MCD(), x).objective, h),
                lambda: log_likelihood(peer() + p * np.log(1 - 1 / h), h),
                target=5,
                rounds=1,
            )

    return all([run(1000, 250, p) for p in (2, 5)])


if __name__ == "__main__":
    every = {f.__name__: f for f in (tclust, grids, mcd, batched_mcd)}
    sys.exit(not all([every[name]() for name in sys.argv[1:] or every]))
