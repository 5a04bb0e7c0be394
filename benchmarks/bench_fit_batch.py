"""`fit_batch` against the exact solver `ckmeans` in a loop."""

import sys

import ckmeans
import numpy as np
from timing import compare

import jaxgkm as gkm

TARGET = 10.0
SHAPES = [(1000, 500), (10_000, 100), (27_000, 500), (700, 1340), (400, 5000)]


def run(replicates, n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(replicates, n)) + rng.choice([-1, 1], size=(replicates, n))
    method = gkm.GeneralizedKMeans(2)

    def peer():
        # Keeping every result would slow the peer down.
        for row in x:
            clusters = ckmeans.ckmeans(row, 2)
        return clusters

    met = compare(f"{replicates} × {n}", lambda: gkm.fit_batch(method, x), peer, TARGET, rounds=15)
    means = [cluster.mean() for cluster in peer()]
    np.testing.assert_allclose(gkm.fit_batch(method, x).centers[-1, :, 0], means, rtol=1e-10)
    return met


if __name__ == "__main__":
    sys.exit(not all([run(*shape) for shape in SHAPES]))
