"""The first call of each verb, which traces and compiles, in a fresh process; and in a second one,
with the persistent cache that the first has filled.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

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
        script = f"{SETUP}print(seconds(lambda: {call}))"
        with tempfile.TemporaryDirectory() as cache:
            settings = {
                "JAX_COMPILATION_CACHE_DIR": cache,
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            run = partial(subprocess.check_output, cwd=sys.path[0], env=os.environ | settings)
            cold, cached = (float(run([sys.executable, "-c", script])) for _ in range(2))
        print(f"{cold:4.1f} s, or {cached:4.1f} s from the cache: {call}", flush=True)
