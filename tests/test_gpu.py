"""An accelerator has its own layouts. Without one, they are run on the CPU and lowered for CUDA."""

import re
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import MEANS, MEDOIDS, blobs, error_on, normals, spherical, training_error
from numpy.testing import assert_allclose

import jaxgkm as gkm
from jaxgkm._numerics import devices
from jaxgkm._numerics.precision import eager_float64
from jaxgkm.simulation import engine
from jaxgkm.simulation.steps import Step


@contextmanager
def gpu_layouts():
    """On a GPU if there is one."""
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 2**28})
    with pytest.MonkeyPatch.context() as patch:
        if devices.on_cpu():
            patch.setattr(devices, "local_devices", lambda: [card])
        jax.clear_caches()
        yield
        jax.clear_caches()


def assert_as_on_the_cpu(work, rtol):
    with gpu_layouts():
        found = work()
    with jax.default_device(jax.devices("cpu")[0]):
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol, rtol), found, work())


@pytest.mark.parametrize(
    ("method", "n", "p"),
    [
        (gkm.GeneralizedKMeans(3, alpha=0.1), 30, 1),
        (gkm.GeneralizedKMeans(3, gkm.penalties.Absolute(), 0.1), 200, 2),
        (gkm.TClust(2, likelihood="mixture", n_starts=4), 5000, 2),
        (gkm.FisherLDA(estimator=gkm.MCD()), 60, 3),
    ],
)
def test_batches_get_the_cpu_s_fits(method, n, p):
    x = np.stack([blobs(n, p, 3, seed=seed) for seed in range(3)])
    assert_as_on_the_cpu(lambda: gkm.fit_batch(method, x, groups=np.arange(n) % 2).centers, 1e-7)


def test_a_study_and_an_influence_function_are_the_cpu_s():
    def work():
        scenarios = {"": gkm.Scenario(normals(0.3), -4.0, 0.05)}
        study = gkm.simulate({1: MEANS, 2: MEDOIDS}, scenarios, 500, 3001, jax.random.key(0))
        return study.mean, gkm.influence(error_on(normals(0.3), MEANS), normals(0.3), [-2.0, 3.0])

    # The draws are made in float32, whose last digit depends on how they are compiled.
    assert_as_on_the_cpu(work, 1e-6)


def assert_fit_for_cuda(traced):
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    # Otherwise float32 products would fall to TF32.
    assert all("HIGHEST" in line for line in re.findall("stablehlo.dot_general.*", text))


@pytest.mark.parametrize("layouts", [nullcontext, gpu_layouts])
def test_fits_and_influence_lower_for_cuda(layouts):
    def everything(x, prior):
        curve = gkm.influence(training_error(MEDOIDS), normals(prior), x[0], group=0)
        surface = gkm.influence(error_on(spherical(2), MEANS), spherical(2), x[:, :2])
        trimmed = [gkm.GeneralizedKMeans(3, penalty, 0.2) for penalty in (MEANS.penalty, jnp.log1p)]
        fits = [gkm.fit_batch(method, x) for method in (MEANS, *trimmed)]
        robust = gkm.TClust(2), gkm.MCD(), gkm.FisherLDA(estimator=gkm.MCD()), gkm.Logistic()
        fits += [gkm.fit_batch(method, x, groups=np.arange(9) % 2) for method in robust]
        wide = jnp.resize(x, (2, 60, 40))
        fits += [gkm.fit_batch(method, wide) for method in (gkm.GeneralizedKMeans(16), gkm.MCD())]
        return fits, curve, surface, gkm.bayes_error(normals(prior))

    with layouts():
        assert_fit_for_cuda(jax.jit(everything).trace(jnp.ones((4, 9)), 0.3))


@pytest.mark.parametrize("F", [normals(), spherical(2)])
def test_a_study_s_step_lowers_for_cuda(F):
    methods, key = [MEANS, gkm.TClust(2), gkm.FisherLDA()], jax.random.key(0)
    with gpu_layouts(), eager_float64():
        step = Step(methods, {}, gkm.Scenario(F), key, 20, np.dtype(np.float32), None)
        spans = np.zeros((1, 2), np.uint32)
        assert_fit_for_cuda(engine.step.trace(step.leaves, spans, step.form, step.design, None))
