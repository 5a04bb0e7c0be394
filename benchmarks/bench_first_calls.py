"""The first call of each verb, which traces and compiles, each in a fresh process."""

import subprocess
import sys

SETUP = """
import jax, numpy as np, jaxgkm as gkm
from bench_simulate import F, METHODS
from timing import seconds
means, x, key = METHODS["2-means"], np.linspace(-4, 4, 200), jax.random.key(0)
from bench_space import grid, model, ours
three = gkm.GeneralizedKMeans(3, gkm.penalties.Huber(1.0), alpha=0.1)
G = gkm.Mixture([gkm.Normal([-1.6, -0.4]), gkm.Normal([0.4, 1.9]), gkm.Normal([1.5, -0.9])])
trimmed = lambda H: gkm.error_rate(gkm.fit(three, H), G)
error = lambda G: gkm.error_rate(gkm.fit(means, G), F)
"""
CALLS = [
    "gkm.fit(means, x)",
    "gkm.fit_batch(means, np.tile(x, (1000, 1)))",
    "gkm.fit(three, grid(400))",
    "gkm.fit(means, F)",
    "gkm.bayes_error(F)",
    "gkm.influence(error, F, x)",
    "gkm.influence(error, F, x, order=2)",
    "gkm.simulate(METHODS, dict(s=gkm.Scenario(F)), 500, 1000, key)",
    "gkm.fit(means, model(2))",
    *(f"gkm.influence(trimmed, G, grid(100), {order})" for order in (1, 2)),
    *(f"ours('r', grid(100, {p}), {order})()" for p in (2, 3, 50) for order in (1, 2)),
]

if __name__ == "__main__":
    for call in CALLS:
        script = f"{SETUP}print('%4.1f s ' % seconds(lambda: {call}), {call!r})"
        subprocess.run([sys.executable, "-c", script], check=True, cwd=sys.path[0])
