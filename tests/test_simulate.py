import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from models import MEANS, MEDOIDS, normals, spherical
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgkm as gkm
from jaxgkm._numerics.normal import normal_deviate

KEY = jax.random.key(0)
METHODS = {"means": MEANS, "medoids": MEDOIDS}


def values(scenario, n=50, replicates=300, methods=METHODS, key=KEY, **options):
    study = gkm.simulate(methods, {"s": scenario}, n, replicates, key, keep_values=True, **options)
    return study.values[0]


def rows(scenario, n, replicates):
    """The samples themselves and their groups, through one statistic for each row."""
    statistics = {f"x{i}": lambda _, sample, i=i: sample.x[i] for i in range(n)}
    statistics |= {f"g{i}": lambda _, sample, i=i: sample.groups[i] for i in range(n)}
    drawn = values(scenario, n, replicates, {"means": MEANS}, statistics=statistics)[0, 2:].T
    return drawn[:, :n], drawn[:, n:].astype(int)


def test_a_study_equals_fitting_and_scoring_its_samples():
    scenario = gkm.Scenario(
        normals(0.4, 3.0, shift=20.0), 17.0, 0.1, design="fixed", test=normals(0.6, shift=20.0)
    )
    x, groups = rows(scenario, 11, 40)
    for method, (training, tested) in zip(METHODS.values(), values(scenario, 11, 40), strict=True):
        fits = gkm.fit_batch(method, x)
        assert_allclose(training, (fits.labels != groups).mean(axis=1))
        assert_allclose(tested, gkm.error_rate(fits, scenario.test), 1e-10)


def test_the_fixed_design_replaces_rows_of_one_group():
    x, groups = rows(gkm.Scenario(normals(0.3), 4.5, 0.2, group=1, design="fixed"), 10, 2000)
    assert ((groups == 0).sum(axis=1) == 3).all()
    assert ((x == 4.5).sum(axis=1) == 2).all()
    assert (groups[x == 4.5] == 1).all()
    assert stats.kstest(x[groups == 0], stats.norm(-1).cdf).pvalue > 0.001


def test_the_iid_design_draws_independent_rows_from_the_contaminated_law():
    first = gkm.Mixture([gkm.Normal(-3, 0.2), gkm.StudentT(3, -1)], [0.3, 0.7])
    F, H = gkm.Mixture([first, gkm.LogNormal(0, 0.5)], [0.4, 0.6]), gkm.Normal(9, 2)
    x, groups = rows(gkm.Scenario(F, H, 0.1, group=0), 5, 20_000)
    laws = gkm.Mixture([first, H], [0.36 / 0.46, 0.1 / 0.46]), F.components[1]
    for group, law in enumerate(laws):
        assert (
            stats.kstest(x[groups == group], lambda y, law=law: oracles.cdf(law, y)).pvalue > 0.001
        )
    assert stats.binomtest((groups == 0).sum(), groups.size, 0.46).pvalue > 0.001
    assert abs(stats.spearmanr(x).statistic - np.eye(5)).max() < 0.03


def test_the_fast_normal_quantile_reaches_the_far_tails():
    tail = np.concatenate([np.geomspace(2.0**-32, 1, 9999), -np.linspace(1e-4, 1, 9999)]).astype(
        "f4"
    )
    exact = np.sign(tail) * stats.norm.isf(abs(tail).astype(float) / 2)
    assert_allclose(jax.jit(normal_deviate)(tail), exact, atol=2e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_numbers_depend_on_the_key_alone(dtype):
    scenario = gkm.Scenario(normals(0.3), -4.0, 0.05)
    base = values(scenario, dtype=dtype)
    assert_array_equal(values(scenario, dtype=dtype, chunk_size=7), base)
    assert_array_equal(values(scenario, dtype=dtype, replicates=100), base[..., :100])
    assert (values(scenario, dtype=dtype, key=jax.random.key(1))[0, 1] != base[0, 1]).all()


def test_summaries_across_blocks_equal_numpy_s():
    study = gkm.simulate(METHODS, {"s": gkm.Scenario(normals(0.3))}, 50, 300, KEY, keep_values=True)
    means, medoids = (study.replicate_values("s", name, "test_error") for name in METHODS)
    assert_allclose(study["s", "means", "test_error"], [means.mean(), stats.sem(means), 0])
    paired = study.difference("s", "medoids", "means", "test_error")
    assert_allclose(paired, [(medoids - means).mean(), stats.sem(medoids - means), 0])

    table = study.to_pandas()
    assert list(table) == ["scenario", "method", "statistic", "mean", "se", "n_failed"]
    assert table.iloc[1].tolist() == [
        "s",
        "means",
        "test_error",
        *study["s", "means", "test_error"],
    ]
    assert study.differences()["mean"][1] == -paired.mean
    assert str(study["s", "medoids", "test_error"]) in str(study).splitlines()[-1]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_remote_models_and_extreme_outliers_lose_nothing(dtype):
    near = values(gkm.Scenario(normals(0.3), -4.0, 0.05), dtype=dtype)
    far = values(gkm.Scenario(normals(0.3, shift=1e8), 1e8 - 4, 0.05), dtype=dtype)
    assert_allclose(far, near, atol=1e-6)

    def left_centers(scenario):
        return values(scenario, dtype=dtype, statistics={"left": lambda fit, _: fit.centers[0]})[
            :, 2
        ]

    broken = [
        left_centers(gkm.Scenario(normals(), x, 0.1, design="fixed")) for x in (1e3, 1e12, 1e200)
    ]
    assert_allclose(broken[1:], [broken[0]] * 2, atol=1e-6)
    apart = [gkm.Scenario(normals(delta=d, shift=d / 2)) for d in (100, 1e9)]
    assert_allclose(*map(left_centers, apart), atol=1e-6)


def test_failures_are_counted_and_left_out():
    coin = gkm.Mixture([gkm.Sample([0.0]), gkm.Sample([1.0])])
    with pytest.warns(RuntimeWarning, match="replicates failed"):
        study = gkm.simulate(METHODS, {"coin": gkm.Scenario(coin)}, 3, 4000, KEY)
    mean, _, failures = study["coin", "means", "training_error"]
    assert mean == 0
    assert stats.binomtest(failures, 4000, 0.25).pvalue > 0.001
    assert f"({failures} failed)" in str(study)


def test_a_statistic_may_use_the_library():
    statistics = {"again": gkm.error_rate, "cutoff": lambda fit, _: jnp.mean(fit.centers)}
    reverse = gkm.Mixture([gkm.Normal(102, 1), gkm.Normal(98, 1)])
    training, _, again, cutoff = values(gkm.Scenario(reverse), statistics=statistics)[0]
    assert_allclose(again, training, atol=1e-15)
    assert abs(cutoff.mean() - 100) < 0.05


def test_progress(capsys):
    values(gkm.Scenario(normals()), progress=True)
    assert "100%" in capsys.readouterr().err
    values(gkm.Scenario(normals()), progress=False)
    assert not capsys.readouterr().err


THREE = gkm.Mixture([gkm.Normal(m, 0.8) for m in ([-2, 0], [2, 0], [0, 3])], [0.3, 0.3, 0.4])


@pytest.mark.parametrize(
    ("F", "outlier", "method", "match"),
    [
        (normals(0.4, 3.0), -9.0, gkm.GeneralizedKMeans(2, alpha=0.2), None),
        (normals(0.4, 3.0), -9.0, gkm.GeneralizedKMeans(3, gkm.penalties.Huber(1.0)), "best"),
        (spherical(3), [50.0, 0, 0], gkm.GeneralizedKMeans(2, jnp.log1p, alpha=0.1), None),
        (spherical(2), gkm.Normal([0, 0], 5), MEDOIDS, "order"),
        (THREE, [9.0, 9.0], gkm.GeneralizedKMeans(3), None),
    ],
)
def test_any_method_in_any_dimension_is_scored_as_error_rate_does(F, outlier, method, match):
    statistics = {
        "training": lambda fit, sample: gkm.error_rate(fit, sample, match),
        "gap": lambda fit, sample: fit.objective - gkm.objective(method, fit.centers, sample),
    }
    size = method.k * F.dimension
    statistics |= {f"t{i}": lambda fit, _, i=i: fit.centers.ravel()[i] for i in range(size)}
    scenario, methods = gkm.Scenario(F, outlier, 0.1, design="fixed"), {"m": method}
    found = values(scenario, 60, 5, methods, statistics=statistics, match=match)[0]
    assert_allclose(found[0], found[2], atol=1e-14)
    assert_allclose(found[3], 0, atol=1e-12)
    tested = [gkm.error_rate(t.reshape(method.k, -1), F, match) for t in found[4:].T]
    assert_allclose(found[1], tested, 1e-9)


@pytest.mark.parametrize("design", ["iid", "fixed"])
@pytest.mark.optimized
def test_samples_in_space_follow_the_scenario(design):
    cov = np.array([[2.0, 0.6], [0.6, 1.0]])
    F = gkm.Mixture([gkm.Normal([1e8, 0], cov=cov), gkm.StudentT(5, [1e8, 9])], [0.3, 0.7])
    statistics = {
        "outliers": lambda _, sample: (sample.x[:, 1] == 40).sum(),
        "first group": lambda _, sample: (sample.groups == 0).sum(),
        "product": lambda _, s: jnp.where(s.groups == 0, (s.x[:, 0] - 1e8) * s.x[:, 1], 0).sum(),
    }
    scenario = gkm.Scenario(F, [1e8, 40.0], 0.1, group=1, design=design)
    options = {"methods": {"means": MEANS}, "statistics": statistics}
    found = values(scenario, 20, 2000, **options)[0]
    first = 6 if design == "fixed" else 5.4
    errors = abs(found[2:].mean(axis=1) - [2, first, 0.6 * first])
    assert (errors <= 3.5 * stats.sem(found[2:], axis=1)).all()
    assert (found[2].std() == 0) == (design == "fixed")
    assert_allclose(values(scenario, 20, 30, chunk_size=7, **options)[0], found[:, :30], 1e-12)


def test_beyond_the_plane_a_test_error_has_five_digits():
    F, method = gkm.Mixture([gkm.Normal(m) for m in 3 * np.eye(3)]), gkm.GeneralizedKMeans(3)
    statistics = {f"t{i}": lambda fit, _, i=i: fit.centers.ravel()[i] for i in range(9)}
    found = values(gkm.Scenario(F), 60, 2, {"m": method}, statistics=statistics, chunk_size=2)[0]
    assert_allclose(found[1], [gkm.error_rate(t.reshape(3, 3), F) for t in found[2:].T], 0, 1e-5)
