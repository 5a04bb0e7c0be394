"""Precision, a caller's `jit`, `vmap` and `grad`, recompiling, and lowering for a GPU."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from models import MEANS, MEDOIDS, centers, error_on, normals, training_error
from numpy.testing import assert_allclose

import jaxgkm as gkm
from jaxgkm import penalties
from jaxgkm._numerics import code_space
from jaxgkm._numerics.derivatives import by_jacobian, derivatives_up_to
from jaxgkm._numerics.fusion import in_one_kernel, materialized, outermost_jit
from jaxgkm._numerics.precision import FOR_ROWS, ONE_CORE_EACH
from jaxgkm._numerics.sorting import prefix_sums

X = np.array([-3.0, 0.7, 2.5])
ROWS = 1e8 + np.array([0.25, 0.5, 4.0, 4.5])
precisions = pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-4), (True, 1e-8)])


def test_results_are_float64_numpy_arrays_with_x64_off():
    results = [
        gkm.Normal(0.1, 1).quantile(0.5),
        gkm.fit(MEANS, ROWS).centers,
        gkm.fit(MEANS, normals()).objective,
        gkm.influence(centers(MEANS), normals(), X),
        normals().sample(jax.random.key(0), 3).x,
    ]
    assert all(type(result) is np.ndarray and result.dtype == np.float64 for result in results)
    assert_allclose(results[0], 0.1, 1e-15)
    assert results[1].ravel().tolist() == [1e8 + 0.375, 1e8 + 4.25]
    assert not jax.config.jax_enable_x64


def test_float32_stays_float32():
    x = X.astype(np.float32)
    results = (
        normals().cdf(x),
        gkm.fit(MEANS, x).centers,
        gkm.influence(centers(MEANS), normals(), x),
    )
    assert {result.dtype for result in results} == {np.dtype(np.float32)}


def test_concrete_data_keeps_its_digits_inside_a_caller_s_jit():
    assert jax.jit(lambda y: y * np.ptp(gkm.fit(MEANS, ROWS).centers))(1.0) == 3.875


def test_one_array_serves_both_precisions():
    F = normals(0.3)
    inside = jax.jit(lambda y: y * ROWS + jnp.sum(y * F.weights))
    inside(1.0)
    assert np.ptp(gkm.fit(MEANS, ROWS).centers) == 3.875
    assert_allclose(gkm.influence(lambda G: G.cdf(0.0), F, 1.0), -oracles.cdf(F, 0.0), 1e-14)


def test_importing_changes_no_setting_and_loads_no_extra():
    script = (
        "import sys, jax; before = dict(jax.config.values); import jaxgkm;"
        "assert before == {name: jax.config.values[name] for name in before};"
        "assert not {'pandas', 'matplotlib', 'optax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@precisions
@pytest.mark.parametrize("method", [MEANS, MEDOIDS], ids=["means", "medoids"])
def test_jit_and_vmap_over_a_model(method, x64, tolerance):
    def results(prior):
        F = normals(prior)
        G = gkm.contaminate(F, -4.0, prior / 4, group=0)
        return training_error(method)(G), gkm.influence(training_error(method), F, X, group=1)

    priors = np.array([0.3, 0.6])
    with jax.enable_x64(x64):
        errors, curves = jax.jit(jax.vmap(results))(priors)
    for prior, error, curve in zip(priors, errors, curves, strict=True):
        assert_allclose(np.append(error, curve), np.append(*results(prior)), atol=tolerance)


@precisions
def test_jit_and_vmap_over_points_and_samples(x64, tolerance):
    def curve(x):
        return gkm.influence(centers(MEANS), normals(), x)

    def error(key):
        sample = normals().sample(key, 200)
        return gkm.error_rate(gkm.fit(MEDOIDS, sample), sample)

    keys = jax.random.split(jax.random.key(0), 3)
    with jax.enable_x64(x64):
        assert_allclose(jax.jit(jax.vmap(curve))(X), curve(X), atol=tolerance)
        assert_allclose(jax.jit(jax.vmap(error))(keys), list(map(error, keys)), atol=tolerance)


def with_penalty(penalty):
    return error_on(normals(0.3), gkm.GeneralizedKMeans(2, penalty))(normals(0.3))


def with_df(df):
    F = gkm.Mixture([gkm.StudentT(df, -1), gkm.LogNormal(0, 0.5)], [0.3, 0.7])
    return training_error(MEANS)(F)


def influence_with(delta):
    method = gkm.GeneralizedKMeans(2, penalties.Huber(delta))
    return gkm.influence(error_on(normals(0.3), method), normals(0.3), 3.0)


@precisions
@pytest.mark.parametrize(
    ("function", "at"),
    [
        (lambda sigma: training_error(MEDOIDS)(normals(0.3, sigma=sigma)), 0.8),
        (lambda prior: gkm.fit(MEANS, normals(prior)).objective, 0.3),
        (lambda q: with_penalty(penalties.Power(q)), 1.5),
        (lambda c: with_penalty(lambda r: jnp.minimum(r, c) ** 2), 2.0),
        (with_df, 5.0),
        (influence_with, 1.0),
    ],
    ids=["scale", "weight", "power", "closure", "df", "influence"],
)
def test_grad_reaches_parameters(function, at, x64, tolerance):
    with jax.enable_x64(x64):
        gradient = jax.grad(function)(at)
    assert_allclose(gradient, oracles.derivative(function, at, 1e-3), atol=tolerance)


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("offsets", [False, True])
def test_a_shared_jacobian_keeps_square_batches_apart(sequential, known, offsets):
    table = jnp.arange(1.0, 9.0).reshape(2, 2, 2) / 8

    def plain(a, t):
        return jnp.stack([jnp.sin(a[0] * t), a[1] * t**3])

    def shared(a, t):
        value = jax.lax.stop_gradient(plain(a, t)) if known else None
        if not offsets:
            return by_jacobian(lambda: plain(a, t), None, value, sequential)
        rows = jnp.stack([t - jax.lax.stop_gradient(t), 0.0])[:, None]
        still = jax.lax.stop_gradient(t)
        return by_jacobian(lambda row: plain(a, still + row[0]), rows, value, sequential)[0]

    def derivatives(function):
        each = jax.vmap(jax.vmap(function, (0, None)), (1, None))
        return derivatives_up_to(2, jax.jit(lambda t: each(table, t)), jnp.array(0.7))

    assert_allclose(derivatives(shared), derivatives(plain), 1e-5)


def test_bad_traced_values_give_nan_and_a_status():
    fits = jax.jit(jax.vmap(lambda s: gkm.fit(MEANS, normals(sigma=s))))(jnp.array([1.0, -1.0]))
    assert fits.status.tolist() == [gkm.Status.SUCCESS, gkm.Status.NOT_FINITE]
    assert np.isnan(fits.centers).ravel().tolist() == [False, False, True, True]


def test_new_numbers_compile_nothing(compilations):
    def work(location, weight, outlier, eps, seed, replicates):
        F = gkm.Mixture([gkm.Normal(location, 1), gkm.Normal(1, 1)], [weight, 1 - weight])
        method = gkm.GeneralizedKMeans(2, lambda r: jnp.log1p((r / (2 + weight)) ** 2))
        G = gkm.contaminate(F, outlier, eps, group=0)
        gkm.error_rate(gkm.fit(method, G), G)
        gkm.bayes_error(F)
        gkm.influence(error_on(F, MEANS), F, np.linspace(-3, 3, replicates))
        gkm.fit(MEANS, G.sample(jax.random.key(seed), 50))
        scenarios = {"": gkm.Scenario(F, outlier, eps, design="fixed" if seed else "iid")}
        gkm.simulate({"": MEANS}, scenarios, 50, replicates, jax.random.key(seed))

    work(-1.0, 0.5, 4.0, 0.1, 0, 200)
    compilations.clear()
    work(np.float64(-2), 0.3, -40, 0.04, 1, 900)
    assert not compilations


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these hints are for the CPU")
def test_xla_still_honours_the_hints_that_speed_leans_on():
    def work(x):
        return prefix_sums(materialized(jnp.exp(x)))

    program = jax.jit(work, compiler_options=ONE_CORE_EACH).lower(jnp.ones((99, 512)))
    calls = re.findall(r" call\(.*", program.compile().as_text())
    assert any("_identity" in call for call in calls)
    assert any("xla_cpu_small_call" in call for call in calls)

    def masked_sums(x):
        return jnp.where(x[:, None] > x[None, :3], x[:, None], 0).sum(axis=2)

    program = outermost_jit(lambda x: in_one_kernel(masked_sums, x), FOR_ROWS)
    compiled = program.lower(jnp.ones((3, 100_000))).compile()
    assert "xla_cpu_small_call" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 10_000


def test_one_kernel_may_ignore_an_argument_or_hold_a_sort():
    def work(x, y):
        return [in_one_kernel(f, x, y) for f in (lambda a, _: 2 * a, lambda a, b: jnp.sort(a) + b)]

    assert_allclose(outermost_jit(work, FOR_ROWS)(-X, X), [-2 * X, X - X[::-1]], 1e-6)


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="the limit is Linux's"
)
def test_compiled_code_is_dropped_before_it_fills_the_process(monkeypatch):
    x = np.random.default_rng(0).normal(size=(2000, 40))
    expected = [gkm.fit_batch(MEANS, x[:, :n]).centers for n in (37, 38, 39)]
    before = code_space.loaded_kernels()
    monkeypatch.setattr(code_space, "_MOST_KERNELS", 0)
    gkm.fit_batch(MEANS, x)
    assert 0 < code_space.loaded_kernels() < before / 2
    assert_allclose(gkm.fit_batch(MEANS, x[:, :37]).centers, expected[0])
