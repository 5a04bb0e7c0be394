"""What conveniences cost: frames and wrappers, the import, and checkpoints."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import polars as pl
from bench_data import groups
from bench_simulate import METHODS, F
from timing import seconds

import jaxgkm as gkm


def overhead(label, dear, plain, most, rounds=15):
    dear(), plain()
    times = np.array([[seconds(dear), seconds(plain)] for _ in range(rounds)])
    ratio, (own, base) = np.median(times[:, 0] / times[:, 1]), 1e3 * np.median(times, axis=0)
    verdict = "ok" if ratio <= most else f"ABOVE {most}"
    print(f"{label:36s} {own:7.1f} ms over {base:7.1f} ms: {ratio:.2f}  {verdict}", flush=True)
    return ratio <= most


def interfaces():
    x, y = groups((100_000, 5), 3, np.float64, apart=6.0), np.arange(100_000) % 3
    frames = {"pandas": pd.DataFrame(x, columns=list("abcde")), "polars": pl.DataFrame(x)}
    methods = {
        gkm.GeneralizedKMeans(3): gkm.sklearn.GeneralizedKMeans(3),
        gkm.TClust(3): gkm.sklearn.TClust(3),
        gkm.FisherLDA(): gkm.sklearn.FisherLDA(),
    }
    for method, wrapper in methods.items():

        def fit(x, method=method):
            return gkm.fit(method, gkm.Sample(x, groups=y) if method.supervised else x)

        calls = {name: partial(fit, frame) for name, frame in frames.items()}
        for name, call in (calls | {"wrapper": partial(wrapper.fit, x, y)}).items():
            yield overhead(f"{type(method).__name__}, {name}", call, partial(fit, x), 1.1)


def imports():
    ours, theirs = ([sys.executable, "-c", f"import {name}"] for name in ("jaxgkm", "jax"))
    yield overhead("import", partial(subprocess.run, ours), partial(subprocess.run, theirs), 1.5, 7)


def checkpoints():
    study = partial(gkm.simulate, METHODS, {"": gkm.Scenario(F)}, 500, 10**6, jax.random.key(0))

    def saved(**options):
        with tempfile.TemporaryDirectory() as folder:
            study(checkpoint=Path(folder, "study.npz"), **options)

    for keep in False, True:
        calls = (partial(call, keep_values=keep, progress=False) for call in (saved, study))
        yield overhead(f"checkpoint, keep_values={keep}", *calls, 1.05, 3)


if __name__ == "__main__":
    names = sys.argv[1:] or ["interfaces", "imports", "checkpoints"]
    sys.exit(not all([met for name in names for met in globals()[name]()]))
