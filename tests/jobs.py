"""What the tests run in other processes: `python jobs.py <job> <folder> <arguments>`."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgkm as gkm
from jaxgkm.simulation import checkpoint


def study(replicates=5003, seed=0, **options):
    F = gkm.Mixture([gkm.Normal(-1, 1), gkm.Normal(1, 1)], [0.3, 0.7])
    settings = {
        "methods": {
            "means": gkm.GeneralizedKMeans(2),
            ("Cauchy", 0.5): gkm.GeneralizedKMeans(2, lambda r: jnp.log1p(r**2), n_starts=2),
        },
        "scenarios": {"clean": gkm.Scenario(F), 0.1: gkm.Scenario(F, -4.0, 0.1, design="fixed")},
        "statistics": {"left": lambda fit, _: fit.centers[0]},
        "n": 20,
        "keep_values": True,
        "key": jax.random.key(seed),
    }
    return gkm.simulate(replicates=replicates, **settings | options)


def resampled():
    x = np.random.default_rng(0).normal(size=40)
    return gkm.bootstrap(gkm.GeneralizedKMeans(2), x, 203).values()


def spread(folder, port=None, host="0"):
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(host), coordinator_bind_address=address)
    study(1001, checkpoint=folder / "checkpoint")
    study(checkpoint=folder / "checkpoint").save(folder / f"study-{host}")
    np.save(folder / f"bootstrap-{host}", resampled())
    print(jax.device_count())
    if port:
        with pytest.raises(ValueError, match="differ in key"):
            study(seed=int(host))
        (folder / "bad-1").write_text("damaged")
        with pytest.raises(ValueError, match="differ in the checkpoint"):
            study(checkpoint=folder / f"bad-{host}")
        with jax.default_device(jax.local_devices()[0]):
            assert study(7 + int(host)).values.shape[-1] == 7 + int(host)


def saving_all_the_time(folder):
    checkpoint._PAUSE = checkpoint._THRIFT = 0
    methods = {"means": gkm.GeneralizedKMeans(2)}
    study(10**9, methods=methods, keep_values=False, checkpoint=folder / "checkpoint")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
