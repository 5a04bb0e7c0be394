"""Fits to data against faiss, batched NumPy, R's `tkmeans`, scikit-learn and `ckmeans`.

Name some of the benchmarks to run only those. Each also checks that our objective is as good.
"""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from r_peer import in_r
from timing import compare

import jaxgkm as gkm

ABSOLUTE = gkm.penalties.Absolute()
THREADS = ThreadPoolExecutor(2)


def groups(shape, k, dtype, apart=2.0, noise=0.0):
    """Overlapping normal groups, with a share of wide noise."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(k, shape[-1]))
    means *= apart / means.std(axis=0).mean() / np.sqrt(shape[-1])
    x = means[rng.integers(k, size=shape[:-1])] + rng.normal(size=shape)
    wild = rng.random(shape[:-1]) < noise
    x[wild] = rng.normal(scale=8, size=x[wild].shape)
    return x.astype(dtype)


def race(label, ours, peer, score, target, rounds=3, tolerance=1e-6):
    """`score` gives the objective of what the peer returns."""
    fast = compare(label, ours, peer, target, rounds)
    excess = np.mean(ours().objective.astype(float) / score(peer())) - 1
    print(f"{'':32s} our objective over the peer's, less 1: {excess:+.1e}", flush=True)
    return fast and excess <= tolerance


def least_squares(x, centers):
    x, centers = x.astype(float), centers.astype(float)
    squares = [((x - t[..., None, :]) ** 2).sum(axis=-1) for t in np.moveaxis(centers, -2, 0)]
    return np.min(squares, axis=0)


def batched_means():
    import faiss

    def run(replicates, n, p, k):
        x, method = groups((replicates, n, p), k, np.float32), gkm.GeneralizedKMeans(k, n_starts=10)

        def part(samples):
            faiss.omp_set_num_threads(1)
            model = faiss.Kmeans(
                p, k, nredo=10, min_points_per_centroid=1, max_points_per_centroid=n
            )
            return [(model.train(sample), model.centroids)[1] for sample in samples]

        return race(
            f"r², {replicates} × {n}, p {p}, k {k}",
            lambda: gkm.fit_batch(method, x),
            lambda: np.concatenate(list(THREADS.map(part, np.array_split(x, 2)))),
            lambda centers: least_squares(x, centers).mean(axis=1),
            target=6,
        )

    shapes = (
        (1000, 500, 2, 2),
        (1000, 500, 2, 3),
        (1000, 500, 5, 4),
        (700, 830, 3, 4),
        (1500, 300, 4, 2),
    )
    return all([run(*shape) for shape in shapes])


def numpy_medians(x, k, starts=10, tol=1e-5):
    """Weiszfeld's steps from random rows, for all of a few samples' starts at once."""
    rng = np.random.default_rng(0)
    samples, n, _ = x.shape
    owner = np.repeat(np.arange(samples), starts)
    centers = x[owner[:, None], rng.random((len(owner), n)).argpartition(k)[:, :k]]
    padded = np.concatenate([x, np.ones_like(x[..., :1])], axis=2)
    columns, sizes = x.transpose(0, 2, 1).copy(), (x**2).sum(axis=2)
    objective, live = np.full(len(owner), np.inf), np.arange(len(owner))
    while live.size:
        rows, t = owner[live], centers[live]
        scores = (t**2).sum(axis=2)[..., None] - 2 * t @ columns[rows]
        least = scores.min(axis=1)
        r = np.sqrt(np.maximum(least + sizes[rows], 1e-4))
        sums = ((scores == least[:, None]) / r[:, None]) @ padded[rows]
        centers[live] = sums[..., :-1] / np.maximum(sums[..., -1:], 1e-30)
        value = r.mean(axis=1)
        falling = objective[live] - value > tol * value
        objective[live], live = value, live[falling]
    best = objective.reshape(samples, starts).argmin(axis=1)
    return centers[np.arange(samples) * starts + best]


def batched_medians():
    def run(replicates, n, p, k):
        x = groups((replicates, n, p), k, np.float32)
        method, chunks = (
            gkm.GeneralizedKMeans(k, ABSOLUTE, n_starts=10),
            np.array_split(x, replicates // 10),
        )
        return race(
            f"r, {replicates} × {n}, p {p}, k {k}",
            lambda: gkm.fit_batch(method, x),
            lambda: np.concatenate(
                list(THREADS.map(lambda chunk: numpy_medians(chunk, k), chunks))
            ),
            lambda centers: np.sqrt(least_squares(x, centers)).mean(axis=1),
            target=8,
        )

    shapes = (1000, 500, 2, 2), (1000, 500, 2, 3), (1000, 500, 5, 4), (700, 830, 3, 4)
    return all([run(*shape) for shape in shapes])


def trimmed():
    def run(n, p, k, alpha):
        x, method = (
            groups((n, p), k, float, 3.0, 0.8 * alpha),
            gkm.GeneralizedKMeans(k, alpha=alpha),
        )
        with in_r(f"tkmeans(x, {k}, {alpha})$centers", x) as peer:
            return race(
                f"trimmed, {n}, p {p}, k {k}, α {alpha}",
                lambda: gkm.fit(method, x),
                lambda: peer().reshape(-1, p),
                lambda centers: np.sort(least_squares(x, centers))[: round(n * (1 - alpha))].mean(),
                target=10,
                rounds=2,
                tolerance=1e-12,
            )

    shapes = (
        (2000, 2, 3, 0.1),
        (2000, 1, 2, 0.05),
        (3000, 6, 2, 0.05),
        (7000, 3, 6, 0.2),
        (20_000, 10, 4, 0.1),
    )
    return all([run(*shape) for shape in shapes])


def large():
    from sklearn.cluster import KMeans

    def run(n, p, k, target):
        x = groups((n, p), k, np.float32)
        method = gkm.GeneralizedKMeans(k, max_iter=20, tol=0.0)
        return race(
            f"20 steps, {n}, p {p}, k {k}",
            lambda: gkm.fit(method, x, init=x[:k]),
            lambda: KMeans(k, init=x[:k], n_init=1, max_iter=20, tol=0).fit(x).cluster_centers_,
            lambda centers: least_squares(x, centers).mean(),
            target,
            tolerance=1e-5,  # Rounding in float32 parts the two paths.
        )

    shapes = (
        (10**6, 16, 16, 1.5),
        (800_000, 12, 20, 1.5),
        (1_200_000, 20, 10, 1.5),
        (200_000, 64, 64, 1.1),
        (250_000, 50, 80, 1.1),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the search did not converge")
        return all([run(*shape) for shape in shapes])


def line():
    import ckmeans

    def run(replicates, n, k):
        x, method = groups((replicates, n, 1), k, float)[..., 0], gkm.GeneralizedKMeans(k)
        return race(
            f"exact, {replicates} × {n}, k {k}",
            lambda: gkm.fit_batch(method, x),
            lambda: [ckmeans.ckmeans(row, k) for row in x],
            lambda fits: np.array([sum(len(c) * c.var() for c in fit) / n for fit in fits]),
            target=2,
            rounds=5,
            tolerance=1e-12,
        )

    shapes = (
        (1000, 500, 3),
        (1000, 500, 5),
        (1000, 500, 10),
        (2000, 250, 7),
        (600, 900, 6),
        (300, 2000, 8),
    )
    return all([run(*shape) for shape in shapes])


if __name__ == "__main__":
    every = {f.__name__: f for f in (batched_means, batched_medians, trimmed, large, line)}
    sys.exit(not all([every[name]() for name in sys.argv[1:] or every]))
