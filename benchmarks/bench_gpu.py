"""On a GPU, against the same work in batched PyTorch and CuPy.

Name some of the benchmarks to run only those. Each also compares our numbers with the peer's, and
with our own on the CPU.
"""

import os
import sys
from functools import cache, partial

# The peers need some of the card too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import bench_simulate
import bench_space
import gpu_peers
import jax
import numpy as np
from bench_data import groups, least_squares
from bench_tclust import shaped
from timing import compare, seconds

import jaxgkm as gkm

TARGET = 2.0


@cache
def libraries():
    return {"PyTorch": gpu_peers.pytorch(), "CuPy": gpu_peers.cupy()}


def race(label, ours, peer):
    """Against the faster library. Return whether the target is met, and that library's result."""
    times = {}
    for name, lib in libraries().items():
        times[name] = min(seconds(partial(peer, lib)) for _ in range(2))
        lib.release()
    print(*(f"{name} {1e3 * time:.1f} ms" for name, time in times.items()), sep=", ")
    faster = partial(peer, libraries()[min(times, key=times.get)])
    return compare(label, ours, faster, TARGET, rounds=3), faster()


def on_the_cpu(call, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return call(*args)


def study(n=500, replicates=2**22):
    model = bench_simulate.PRIOR, bench_simulate.OUTLIER, bench_simulate.EPS
    scenarios = {"": gkm.Scenario(bench_simulate.F, *model[1:], design="fixed")}

    def ours(replicates=replicates):
        key = jax.random.key(0)
        return gkm.simulate(bench_simulate.METHODS, scenarios, n, replicates, key, "f4", False)

    label = f"study, {replicates} × {n}"
    met, theirs = race(label, ours, lambda lib: gpu_peers.study(lib, *model, n, replicates))
    print(f"  {replicates / seconds(ours) / 1e6:.1f} million replicates a second")
    gap = abs(ours(2**17).mean - on_the_cpu(ours, 2**17).mean).max()
    print(f"  largest gap to the CPU's means: {gap:.1e}")
    own = ours()
    return met and (abs(own.mean[0] - theirs) < 7 * own.se[0]).all()


def k_means(replicates=20_000, n=500, p=2, k=3):
    x = groups((replicates, n, p), k, np.float32)
    ours = partial(gkm.fit_batch, gkm.GeneralizedKMeans(k, n_starts=10))
    label = f"k-means, {replicates} × {n}, p {p}, k {k}"
    met, (centers, _) = race(label, partial(ours, x), lambda lib: gpu_peers.k_means(lib, x, k, 10))
    own = ours(x).objective
    excess = np.mean(own / least_squares(x, centers).mean(axis=1)) - 1
    same = np.isclose(own[:1000], on_the_cpu(ours, x[:1000]).objective, 1e-5).mean()
    print(f"  our objective over the peer's, less 1: {excess:+.1e}; as on the CPU: {same:.1%}")
    return met and excess < 1e-6


def tclust(replicates=4000, n=500, k=3):
    """The peer has the scheme and the 500 starts of R's `tclust`, and ours has its defaults."""
    x = np.stack([shaped(n, 2, k, seed=seed) for seed in range(replicates)]).astype(np.float32)
    ours = partial(gkm.fit_batch, gkm.TClust(k, 0.1))

    def peer(lib):
        parts = np.array_split(x, -(-replicates // 1000))
        return np.concatenate([gpu_peers.tclust(lib, part, k, 0.1, 12, 500)[0] for part in parts])

    met, theirs = race(f"TCLUST, {replicates} × {n}, p 2, k {k}", partial(ours, x), peer)
    own = ours(x).objective
    same = np.isclose(own[:200], on_the_cpu(ours, x[:200]).objective, 1e-5).mean()
    gain = np.mean(own - theirs)
    print(f"  our mean log-likelihood less the peer's: {gain:+.1e}; as on the CPU: {same:.1%}")
    return met and gain > -1e-6


def influence(side=300):
    x = bench_space.grid(side)
    ours, model = bench_space.ours("r²", x), (bench_space.PRIOR, bench_space.MEAN)
    label = f"influence, {side} × {side} points"
    met, theirs = race(label, ours, lambda lib: gpu_peers.influence(lib, *model, x))
    print(f"  largest gap to the CPU's: {abs(ours() - on_the_cpu(ours)).max():.1e}")
    return met and np.median(abs(ours() - theirs)) < 1e-6


BENCHMARKS = {run.__name__: run for run in (study, k_means, tclust, influence)}

if __name__ == "__main__":
    print(jax.devices("gpu")[0].device_kind, "with JAX", jax.__version__)
    sys.exit(not all([BENCHMARKS[name]() for name in sys.argv[1:] or BENCHMARKS]))
