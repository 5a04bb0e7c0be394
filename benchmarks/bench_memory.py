"""The peak memory of a study, of influence at 100,000 points and of large fits, each run alone."""

import subprocess
import sys

MOST_MB, MOST_GROWTH, MOST_OTHER_MB = 1000, 1.5, 2000
STUDY = """
import sys, jax, jaxgkm as gkm
from bench_simulate import F, METHODS
from timing import seconds
scenarios = dict(s=gkm.Scenario(F, -4.0, 0.05))
study = lambda count: gkm.simulate(METHODS, scenarios, 500, count, jax.random.key(0), "f8", False)
study(1)
print("%.2f s" % seconds(lambda: study({})), end=", ", file=sys.stderr)
"""
INFLUENCE = """
import numpy as np
from bench_space import ours
ours("r", np.random.default_rng(0).normal(size=(100_000, {})), order=2)()
"""
FIT = """
import sys, warnings, numpy as np, jaxgkm as gkm
from timing import seconds
warnings.filterwarnings("ignore", "the search did not converge")
x = np.random.default_rng(0).standard_normal(({0}, 16), np.float32)
method = gkm.GeneralizedKMeans(16, alpha={1}, max_iter=20)
warm = min(seconds(lambda: gkm.fit(method, x, init={2})) for _ in range(3))
print(f"{{warm:.2f}} s", end=", ", file=sys.stderr)
"""
TCLUST = """
import jaxgkm as gkm
from bench_tclust import shaped
gkm.fit(gkm.TClust(5, 0.1, likelihood={!r}, n_starts={}), shaped(10**6, 10, 5))
"""
PEAK = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"


def peak(label, script):
    output = subprocess.check_output([sys.executable, "-c", script + PEAK], cwd=sys.path[0])
    megabytes = int(output) / 1024
    print(f"{label}: {megabytes:.0f} MB", flush=True)
    return megabytes


if __name__ == "__main__":
    small, large = (peak(f"{n:,} replicates", STUDY.format(n)) for n in (10**5, 10**7))
    influence = max(peak(f"influence, p = {p}", INFLUENCE.format(p)) for p in (2, 50))
    fits = [
        peak(f"fit, {n:,} rows, α = {alpha}, init={init}", FIT.format(n, alpha, init))
        for alpha, init in ((0, "x[:16]"), (0, None), (0.1, None))
        for n in (10**6, 10**7)
    ]
    tclust = max(
        peak(f"TClust, {likelihood}, n_starts={starts}", TCLUST.format(likelihood, starts))
        for likelihood, starts in (
            ("classification", None),
            ("mixture", None),
            ("classification", 5000),
        )
    )
    met = large < min(MOST_MB, MOST_GROWTH * small) and max(influence, tclust) < MOST_OTHER_MB
    sys.exit(not (met and max(fits) < 3 * 64 * 10**7 / 2**20))
