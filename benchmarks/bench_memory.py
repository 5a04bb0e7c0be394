"""The peak memory of a study of n = 500, each in a fresh process."""

import resource
import subprocess
import sys

MOST_MB, MOST_GROWTH = 1000, 1.5
STUDY = """
import jax, jaxgkm as gkm
from bench_simulate import F, METHODS
scenarios = dict(s=gkm.Scenario(F, -4.0, 0.05))
gkm.simulate(METHODS, scenarios, 500, {}, jax.random.key(0), progress=False)
"""


def peak_so_far(replicates):
    subprocess.run([sys.executable, "-c", STUDY.format(replicates)], check=True, cwd=sys.path[0])
    megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{replicates:>9,} replicates: {megabytes:.0f} MB")
    return megabytes


if __name__ == "__main__":
    small, large = peak_so_far(100_000), peak_so_far(1_000_000)
    sys.exit(not (large < MOST_MB and large <= MOST_GROWTH * small))
