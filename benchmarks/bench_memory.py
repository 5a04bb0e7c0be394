"""The peak memory of a study of n = 500 and of influence at 100,000 points, in fresh processes."""

import subprocess
import sys

MOST_MB, MOST_GROWTH, MOST_INFLUENCE_MB = 1000, 1.5, 2000
STUDY = """
import jax, jaxgkm as gkm
from bench_simulate import F, METHODS
scenarios = dict(s=gkm.Scenario(F, -4.0, 0.05))
gkm.simulate(METHODS, scenarios, 500, {}, jax.random.key(0), progress=False)
"""
INFLUENCE = """
import numpy as np
from bench_space import ours
ours("r", np.random.default_rng(0).normal(size=(100_000, {})), order=2)()
"""
PEAK = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"


def peak(label, script):
    output = subprocess.check_output([sys.executable, "-c", script + PEAK], cwd=sys.path[0])
    megabytes = int(output) / 1024
    print(f"{label}: {megabytes:.0f} MB")
    return megabytes


if __name__ == "__main__":
    small, large = (peak(f"{n:,} replicates", STUDY.format(n)) for n in (100_000, 1_000_000))
    influence = max(peak(f"influence, p = {p}", INFLUENCE.format(p)) for p in (2, 50))
    sys.exit(not (large < min(MOST_MB, MOST_GROWTH * small) and influence < MOST_INFLUENCE_MB))
