"""The first call of each verb, which traces and compiles, each in a fresh process."""

import subprocess
import sys

SETUP = """
import jax, numpy as np, jaxgkm as gkm
from bench_simulate import F, METHODS
from timing import seconds
means, x, key = METHODS["2-means"], np.linspace(-4, 4, 200), jax.random.key(0)
error = lambda G: gkm.error_rate(gkm.fit(means, G), F)
"""
CALLS = [
    "gkm.fit(means, x)",
    "gkm.fit_batch(means, np.tile(x, (1000, 1)))",
    "gkm.fit(means, F)",
    "gkm.bayes_error(F)",
    "gkm.influence(error, F, x)",
    "gkm.influence(error, F, x, order=2)",
    "gkm.simulate(METHODS, dict(s=gkm.Scenario(F)), 500, 1000, key)",
]

if __name__ == "__main__":
    for call in CALLS:
        script = f"{SETUP}print(f'{{seconds(lambda: {call}):4.1f}} s  {call}')"
        subprocess.run([sys.executable, "-c", script], check=True, cwd=sys.path[0])
