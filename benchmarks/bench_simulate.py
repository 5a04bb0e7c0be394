"""`simulate` against batched NumPy: both methods, with training and test error."""

import sys
from functools import partial
from itertools import product

import jax
import numpy as np
import numpy_study
from timing import compare

import jaxgkm as gkm

TARGET = 2.0
PRIOR, OUTLIER, EPS = 0.3, -4.0, 0.05
F = gkm.Mixture([gkm.Normal(-1, 1), gkm.Normal(1, 1)], [PRIOR, 1 - PRIOR])
METHODS = {
    "2-means": gkm.GeneralizedKMeans(2),
    "2-medoids": gkm.GeneralizedKMeans(2, gkm.penalties.Absolute()),
}


def run(dtype, design, n):
    replicates = 20_000_000 // n
    scenarios = {"": gkm.Scenario(F, OUTLIER, EPS, design=design)}
    ours = partial(gkm.simulate, METHODS, scenarios, n, replicates, jax.random.key(0), dtype, False)
    peer = partial(numpy_study.study, PRIOR, OUTLIER, EPS, design, n, replicates, 0, dtype)
    met = compare(f"{dtype.__name__} {design} n={n} R={replicates}", ours, peer, TARGET)
    study = ours()
    np.testing.assert_array_less(abs(study.mean[0] - peer().mean(axis=0)), 7 * study.se[0])
    return met


if __name__ == "__main__":
    sizes = [int(n) for n in sys.argv[1:]] or [100, 500, 1340, 5000]
    cases = product([np.float64, np.float32], ["fixed", "iid"], sizes)
    sys.exit(not all([run(*case) for case in cases]))
