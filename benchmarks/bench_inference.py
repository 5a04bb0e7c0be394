"""The bootstrap against a loop in R, its memory, and the times of the asymptotic calls."""

import sys

import numpy as np
from bench_memory import peak
from bench_tclust import shaped
from r_peer import in_r
from timing import seconds

import jaxgkm as gkm

REPLICATES, IN_R = 1000, 20
MEMORY = """
import numpy as np, jaxgkm as gkm
x = np.random.default_rng(0).normal(size=(2000, 1))
gkm.bootstrap(gkm.GeneralizedKMeans(2), x, {}, progress=False)
"""


def resampling(name, method, n, p):
    """R's loop is timed on fewer resamples, before and after ours. Ours includes compiling."""
    x = shaped(n, p, method.k)
    loop = f"replicate({IN_R}, {name}(x[sample({n}, replace = TRUE), ], {method.k}, 0.1)$obj)"
    with in_r(loop, x) as peer:
        before = seconds(peer)
        first, warm = (
            seconds(lambda: gkm.bootstrap(method, x, REPLICATES, progress=False)) for _ in range(2)
        )
        slow = (before + seconds(peer)) / 2 * REPLICATES / IN_R
    print(
        f"{name}, {n} rows, p {p}, k {method.k}: first {first:.1f} s  warm {warm:.1f} s"
        f"  peer {slow:.0f} s  ratios {slow / first:.0f}, {slow / warm:.0f}",
        flush=True,
    )
    return slow / warm >= 10


def calls():
    means, medoids = gkm.GeneralizedKMeans(2), gkm.GeneralizedKMeans(2, gkm.penalties.Absolute())

    def curve(p):
        for delta in np.linspace(0.5, 6, 50):
            mean = delta / 2 * np.eye(p)[0]
            gkm.arce(medoids, means, gkm.Mixture([gkm.Normal(-mean), gkm.Normal(mean)]))

    for label, call in {
        "50 values of arce, p = 1": lambda: curve(1),
        "50 values of arce, p = 5": lambda: curve(5),
        "standard_errors, medians, 1,500 × 2": lambda: gkm.standard_errors(
            medoids, shaped(1500, 2, 2)
        ),
        "standard_errors, TClust, 20,000 × 5": lambda: gkm.standard_errors(
            gkm.TClust(3, 0.1), shaped(20_000, 5, 3)
        ),
    }.items():
        print(f"{label}: first {seconds(call):.1f} s  warm {seconds(call):.3f} s", flush=True)


if __name__ == "__main__":
    # First, since a child inherits its parent's peak.
    small, large = (peak(f"{n:,} resamples", MEMORY.format(n)) for n in (5000, 100_000))
    fast = [
        resampling(name, method(k, alpha=0.1), n, p)
        for name, method in (("tkmeans", gkm.GeneralizedKMeans), ("tclust", gkm.TClust))
        for n, p, k in ((270, 2, 3), (1000, 5, 2))
    ]
    calls()
    sys.exit(not (all(fast) and large < 1.2 * small))
