import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import jobs
import numpy as np
import pytest
from jobs import study
from models import MEANS, normals
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgkm as gkm
from jaxgkm._numerics.precision import eager_float64
from jaxgkm.simulation import engine
from jaxgkm.simulation.tally import Tally

SMALL = {"methods": {"means": MEANS}, "keep_values": False}


@pytest.fixture
def start(tmp_path):
    started = []

    def start(job, *arguments, **environment):
        cache = jax.config.jax_compilation_cache_dir
        environment |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        command = [sys.executable, jobs.__file__, job, tmp_path, *map(str, arguments)]
        started.append(
            subprocess.Popen(command, env=os.environ | environment, stdout=-1, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture(scope="module")
def whole():
    return study()


def assert_same(found, expected, rtol=0):
    assert (found.scenarios, found.methods) == (expected.scenarios, expected.methods)
    assert (found.statistics, found.n) == (expected.statistics, expected.n)
    assert found.replicates == expected.replicates
    parts = (
        (one.mean, one.se, one.n_failed, *one.paired, 0 if one.values is None else one.values)
        for one in (found, expected)
    )
    for a, b in zip(*parts, strict=True):
        assert_allclose(a, b, rtol, rtol)


@pytest.mark.parametrize("hosts", [1, 2])
def test_devices_and_hosts_change_no_number(hosts, start, whole, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1] if hosts > 1 else ""
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4" if hosts == 1 else "1"}
    for host, process in enumerate([start("spread", port, i, **devices) for i in range(hosts)]):
        assert process.communicate(timeout=600)[0].split()[-1:] == ["4" if hosts == 1 else "2"]
        assert process.returncode == 0
        assert_same(gkm.Study.load(tmp_path / f"study-{host}"), whole, 1e-12)
        assert_allclose(np.load(tmp_path / f"bootstrap-{host}.npy"), jobs.resampled(), 1e-12)


def test_a_study_killed_at_random_moments_equals_one_that_ran_through(start, tmp_path):
    path, done, rng = tmp_path / "checkpoint", 0, np.random.default_rng(0)
    for how in signal.SIGKILL, signal.SIGINT, signal.SIGKILL:
        process = start("saving_all_the_time")
        while not path.exists() or gkm.Study.load(path).replicates == done:
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(rng.uniform(0, 0.1))
        process.send_signal(how)
        process.wait(60)
        done = gkm.Study.load(path).replicates
    assert_same(study(done + 77, checkpoint=path, **SMALL), study(done + 77, **SMALL))


def test_a_saved_study_is_loaded_and_extended(whole, tmp_path):
    path = tmp_path / "new" / "study.npz"
    study(300).save(path)
    assert_same(gkm.Study.load(path), study(300))
    assert_same(study(checkpoint=str(path), chunk_size=2**40), whole, 1e-12)
    assert str(gkm.Study.load(path)) == str(whole)
    assert list(path.parent.iterdir()) == [path]


def test_version_1_still_opens(whole, tmp_path):
    saved = Path(__file__).parent / "reference" / "study_v1.npz"
    loaded = gkm.Study.load(saved)
    assert (loaded.scenarios, loaded.methods) == (("clean", 0.1), ("means", ("Cauchy", 0.5)))
    assert_allclose(loaded.mean, loaded.values.mean(axis=-1))
    assert_allclose(loaded.se, stats.sem(loaded.values, axis=-1))
    (tmp_path / "copy").write_bytes(saved.read_bytes())
    # The draws are made in float32, whose last digit depends on the processor.
    assert_allclose(study(checkpoint=tmp_path / "copy").mean, whole.mean, 1e-4)


class Mine(gkm.penalties.Penalty):
    def value(self, r):
        return r**1.5


def cauchy(penalty, n_starts=2):
    second = gkm.GeneralizedKMeans(2, penalty, n_starts=n_starts)
    return {"methods": {"means": MEANS, ("Cauchy", 0.5): second}}


def scenarios(F=None, eps=0.1):
    dirty = gkm.Scenario(normals(0.3), -4.0, eps, design="fixed")
    return {"scenarios": {"clean": gkm.Scenario(F or normals(0.3)), 0.1: dirty}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, r"key was .*\[0, 0\], and is now .*\[0, 1\]"),
        ({"n": 30}, "n was 20, and is now 30"),
        ({"dtype": np.float32}, "dtype was"),
        ({"match": "best"}, "match was 'order'"),
        ({"keep_values": False}, "keep_values was True"),
        ({"methods": {"means": MEANS}}, "methods was"),
        (cauchy(lambda r: jnp.log1p(r**2), 3), "n_starts was 2, and is now 3"),
        (cauchy(lambda r: jnp.log1p(r**4)), "penalty.function was function"),
        (cauchy(gkm.penalties.Cauchy(1.0)), "penalty was Custom, and is now Cauchy$"),
        (scenarios(eps=0.2), r"scenarios\[0.1\].eps was 0.1, and is now 0.2"),
        (scenarios(normals(0.4)), r"scenarios\['clean'\].F.weights was \[0.3, 0.7\]"),
        ({"statistics": {"left": lambda fit, _: fit.centers[1]}}, r"statistics\['left'\] was"),
        ({"replicates": 5}, "already has 5003 replicates"),
    ],
)
def test_a_checkpoint_of_another_study_is_refused(change, message, whole, tmp_path):
    whole.save(path := tmp_path / "study")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        study(checkpoint=path, **change)
    assert path.read_bytes() == before


def test_a_function_is_known_by_its_code_and_numbers(monkeypatch):
    def recipe(penalty):
        with eager_float64():
            return gkm._numerics.recipes.recipe_of({"": gkm.GeneralizedKMeans(2, penalty)})

    def with_table(last):
        table = np.append(np.ones(20), last)
        return lambda r: jax.nn.softplus(jax.jit(lambda r: (table * r).sum())(r))

    assert recipe(with_table(1.0)) == recipe(with_table(1.0)) != recipe(with_table(1 + 1e-15))
    assert recipe(lambda r: r**1.5) != recipe(lambda r: r**1.6)
    before = recipe(Mine())
    monkeypatch.setattr(Mine, "value", lambda _, r: r**1.6)
    assert recipe(Mine()) != before


def test_damage_is_reported_and_left(tmp_path):
    path, rng = tmp_path / "study", np.random.default_rng(0)
    original = study(300, checkpoint=path, **SMALL)
    good = path.read_bytes()
    for bad in (
        b"",
        b"my notes",
        good[:-30],
        good[: len(good) // 2],
        good.replace(b"clean", b"dirty"),
    ):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match="damaged"):
            study(300, checkpoint=path, **SMALL)
        assert path.read_bytes() == bad
    for at in rng.integers(len(good), size=300):
        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << rng.integers(8)]) + good[at + 1 :])
        try:
            loaded = gkm.Study.load(path)
        except ValueError:
            continue
        assert_same(loaded, original)


def test_a_later_format_and_a_name_that_json_lacks_are_refused(tmp_path):
    np.savez(tmp_path / "later", header=json.dumps({"format": "jaxgkm study", "version": 2}))
    with pytest.raises(ValueError, match="version 2"):
        gkm.Study.load(tmp_path / "later.npz")
    with pytest.raises(ValueError, match=r"the name .* cannot be saved"):
        study(methods={frozenset(): MEANS}, checkpoint=tmp_path / "study")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_last_checkpoint_whole(error, tmp_path, monkeypatch):
    study(300, checkpoint=(path := tmp_path / "study"), **SMALL)
    before = path.read_bytes()

    def fail(_):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        study(600, checkpoint=path, **SMALL)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_study_too_large_for_the_device_runs_in_smaller_chunks(monkeypatch):
    expected, real = study(700, **SMALL), engine.step

    def cramped(leaves, spans, form, design, mesh):
        if design.size > 20:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return real(leaves, spans, form, design, mesh)

    monkeypatch.setattr(engine, "step", cramped)
    assert_same(study(700, **SMALL), expected, 1e-12)


def test_sums_do_not_depend_on_how_the_replicates_arrive():
    rng = np.random.default_rng(0)
    values = 1e9 + rng.normal(size=(2, 3, 2, 3000))
    values[rng.random(values.shape) < 0.1], values[0, 0, 0, :700] = np.inf, np.nan
    once = tally = Tally.empty(2, 3, 2)
    for part in np.split(values, np.sort(rng.integers(3000, size=20)), axis=-1):
        tally = tally.added(part)
    assert_array_equal(tally.summary(), once.added(values).summary())
    finite = np.where(np.isfinite(values), values - 1e9, np.nan)
    cells = np.concatenate([finite, finite[:, [0, 0, 1]] - finite[:, [1, 2, 2]]], axis=1)
    mean, se, _ = tally.summary()
    assert_allclose(mean, np.nanmean(cells, axis=-1) + np.repeat([1e9, 0], 3)[:, None], 1e-12)
    assert_allclose(se, stats.sem(cells, axis=-1, nan_policy="omit"), 1e-12)
