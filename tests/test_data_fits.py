"""The search and its steps, on data in any dimension."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from models import MEANS, MEDOIDS, blobs, spherical
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgkm as gkm
from jaxgkm import penalties

PENALTIES = {
    "squared": (penalties.Squared(), np.square),
    "absolute": (penalties.Absolute(), abs),
    "huber": (penalties.Huber(1.0), lambda r: np.where(r < 1, r**2 / 2, r - 0.5)),
    "cauchy": (penalties.Cauchy(1.5), lambda r: np.log1p((r / 1.5) ** 2)),
    "tukey": (penalties.Tukey(3.0), lambda r: 1.5 * (1 - np.maximum(1 - r**2 / 9, 0) ** 3)),
    "fourth power": (penalties.Power(4.0), lambda r: r**4),
    "power 1.2": (penalties.Power(1.2), lambda r: r**1.2),
    "own": (lambda r: -jnp.exp(-(r**2) / 4), lambda r: -np.exp(-(r**2) / 4)),
}
X = np.concatenate([blobs(56, 2, 3, seed=2), [[9, 9], [-12, 3], [0, 14], [1, 13]]])
unconverged = pytest.mark.filterwarnings("ignore:.*the search did not converge")


def method_for(name, k=3, **options):
    return gkm.GeneralizedKMeans(k, PENALTIES[name][0], **options)


@pytest.mark.parametrize("trimmed", [0, 6])
@pytest.mark.parametrize("name", PENALTIES)
def test_equals_a_general_optimiser_from_many_starts(name, trimmed):
    omega, fit = PENALTIES[name][1], gkm.fit(method_for(name, n_trimmed=trimmed), X)
    centers, least = oracles.optimised(X, 3, omega, trimmed, starts=20)
    assert_allclose(fit.objective, oracles.mean_penalty(X, fit.centers, omega, trimmed), 1e-12)
    assert fit.objective <= least + 1e-12
    if fit.objective > least - 1e-8:
        assert_allclose(fit.centers, centers, atol=1e-4)
    table = oracles.distances(X, fit.centers)
    kept = table.min(axis=1).argsort().argsort() < len(X) - trimmed
    assert_array_equal(fit.labels, np.where(kept, table.argmin(axis=1), -1))


@unconverged
@pytest.mark.parametrize("alpha", [0.0, 0.2])
@pytest.mark.parametrize(
    "penalty",
    [
        *(PENALTIES[name][0] for name in ("squared", "absolute", "tukey")),
        *map(penalties.Power, (0.5, 4, 12)),
    ],
    ids=["squared", "absolute", "tukey", "root", "fourth", "twelfth"],
)
def test_the_objective_never_rises(penalty, alpha):
    rng = np.random.default_rng(0)
    starts = np.concatenate([rng.normal(scale=5, size=(4, 3, 2)), X[:12].reshape(4, 3, 2)])
    methods = (gkm.GeneralizedKMeans(3, penalty, alpha, max_iter=i, tol=0.0) for i in range(25))
    samples = np.broadcast_to(X, (8, *X.shape))
    path = np.array([gkm.fit_batch(method, samples, init=starts).objective for method in methods])
    assert (np.diff(path, axis=0) <= 1e-13 * path[1:]).all()
    assert path[-1].mean() < 0.9 * path[0].mean()


@unconverged
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("n", "p", "k", "trimmed", "dtype", "shift"),
    [
        (300, 2, 4, 30, float, 0),
        (3000, 3, 5, 0, float, 1e8),
        (500, 7, 40, 0, float, 0),
        (900, 40, 3, 50, float, 0),
        (2000, 24, 150, 0, float, 0),
        (140_001, 12, 18, 0, np.float32, 0),
        (140_001, 12, 18, 0, np.float32, 1e4),
        (600_001, 5, 5, 9999, float, 0),
    ],
)
def test_from_given_centres_the_steps_are_lloyd_s(n, p, k, trimmed, dtype, shift):
    x = (shift + blobs(n, p, k, apart=1.0)).astype(dtype)
    steps, tolerance = (3, 1e-7) if dtype is float else (1, 1e-3)
    fit = gkm.fit(gkm.GeneralizedKMeans(k, n_trimmed=trimmed, max_iter=steps), x, init=x[:k])
    assert fit.centers.dtype == dtype
    assert_allclose(
        fit.centers - shift, oracles.lloyd(x - shift, x[:k] - shift, steps, trimmed), 0, tolerance
    )
    assert_allclose(fit.objective, oracles.mean_penalty(x, fit.centers, trimmed=trimmed), 1e-6)
    nearest, kept = oracles.distances(x, fit.centers).argmin(axis=1), fit.labels >= 0
    assert kept.sum() == n - trimmed
    assert_array_equal(fit.labels[kept], nearest[kept])
    assert_array_equal(fit.predict(x), nearest)


def test_a_loose_tolerance_still_waits_for_the_labels_to_repeat():
    x = blobs(400, 2, 1)
    loose, strict = (gkm.fit(gkm.GeneralizedKMeans(4, tol=t), x, init=x[:4]) for t in (0.5, 0.0))
    assert_array_equal(loose.centers, strict.centers)
    assert loose.n_iter == strict.n_iter > 5


@pytest.mark.parametrize("name", ["squared", "absolute", "cauchy"])
@pytest.mark.parametrize("alpha", [0.0, 0.15])
def test_integer_weights_equal_repeated_rows(name, alpha):
    weights = np.random.default_rng(0).multinomial(100, np.ones(len(X)) / len(X))
    method = method_for(name, alpha=alpha)
    repeated = gkm.fit(method, np.repeat(X, weights, axis=0))
    x = np.where(weights[:, None] > 0, X, 1e300)
    fits = [gkm.fit(method, gkm.Sample(x, factor * weights)) for factor in (1, 0.1, 1e-200)]
    fits.append(gkm.fit(method_for(name, n_trimmed=int(100 * alpha)), gkm.Sample(x, weights)))
    for fit in fits:
        assert_allclose(fit.centers, repeated.centers, atol=1e-8)
        assert_allclose(fit.objective, repeated.objective, 1e-12)
    assert_allclose(
        gkm.objective(method, fit.centers, gkm.Sample(X, weights)), fit.objective, 1e-12
    )


def test_the_row_at_the_edge_is_split_and_keeps_its_label():
    sample = gkm.Sample([[0, 0], [1, 0], [5, 0], [90, 0]], [4, 3, 2, 1])
    fit = gkm.fit(gkm.GeneralizedKMeans(1, alpha=0.25), sample)
    assert_allclose(fit.centers, [[5.5 / 7.5, 0]])
    assert fit.labels.tolist() == [0, 0, 0, -1]
    assert gkm.fit(gkm.GeneralizedKMeans(1, alpha=0.3), sample).labels.tolist() == [0, 0, -1, -1]


@pytest.mark.parametrize("name", ["squared", "absolute", "huber"])
def test_shifts_rotations_and_scales_carry_through(name):
    x, rotation = blobs(150, 3, 2, apart=1.0), stats.ortho_group.rvs(3, random_state=0)
    method = method_for(name, 5, alpha=0.1)
    base = gkm.fit(method, x)
    scales = [1.0] if name == "huber" else [1e-200, 3e150]
    for shift, scale in (1e7, 1.0), *((0.0, scale) for scale in scales):
        moved = gkm.fit(method, shift + scale * x @ rotation)
        centers = (moved.centers - shift) / scale @ rotation.T
        order = centers[:, 0].argsort()
        assert_allclose(centers[order], base.centers, atol=1e-7)
        assert_allclose(moved.radius / scale, base.radius, 1e-7)
        assert_array_equal(np.append(order.argsort(), -1)[moved.labels], base.labels)


@pytest.mark.parametrize("name", ["squared", "absolute", "cauchy"])
def test_a_large_sample_approaches_its_distribution(name):
    F, method = spherical(2), method_for(name, 2, alpha=0.1)
    found, limit = gkm.fit(method, F.sample(jax.random.key(0), 300_000)), gkm.fit(method, F)
    assert_allclose(found.centers, limit.centers, atol=0.03)
    assert_allclose([found.objective, found.radius], [limit.objective, limit.radius], 0.01)


@pytest.mark.parametrize("p", [1, 2, 40])
def test_spatial_medians_on_and_near_rows(p):
    rng, method = np.random.default_rng(p), gkm.GeneralizedKMeans(1, MEDOIDS.penalty)
    x = rng.integers(-2, 3, size=(300, 7, p)) * 0.1
    x[::2, 1], x[::3, 2] = x[::2, 0], x[::3, 0] * (1 + 2**-50)
    for start in x[:, :1], x[:, :1] + 1e-13, x.mean(axis=1, keepdims=True):
        gaps = x - gkm.fit_batch(method, x, init=start).centers
        lengths = np.linalg.norm(gaps, axis=2, keepdims=True)
        # At the optimum, the rows under the centre can balance the others' pull.
        pull = np.linalg.norm(
            (gaps / np.where(lengths > 1e-12, lengths, np.inf)).sum(axis=1), axis=1
        )
        assert (pull <= (lengths <= 1e-12).sum(axis=(1, 2)) + 1e-6).all()


@pytest.mark.parametrize("name", PENALTIES)
def test_a_cluster_of_one_row_holds_up_no_other(name):
    start = np.array([[0.0, 1.0], [3.0, -2.0], [99.0, 99.0]])
    alone = gkm.fit(method_for(name, 2), X, init=start[:2])
    beside = gkm.fit(method_for(name), np.vstack([X, start[2]]), init=start)
    assert_allclose(beside.centers, np.vstack([alone.centers, start[2]]), atol=1e-7)


def test_a_median_that_is_a_row_is_that_row_exactly():
    x = np.array([[0.1, 0.7], [1.1, 0.7], [-0.4001, 0.7 + 0.75**0.5]])
    assert_array_equal(gkm.fit(gkm.GeneralizedKMeans(1, MEDOIDS.penalty), x).centers, x[:1])


def test_a_concave_penalty_finds_the_best_pair_of_rows():
    x = blobs(40, 1, 2)[:, 0]
    least = min(oracles.mean_penalty(x, [a, b], np.sqrt) for a in x for b in x)
    assert_allclose(gkm.fit(gkm.GeneralizedKMeans(2, penalties.Power(0.5)), x).objective, least)


@pytest.mark.parametrize(("method", "n"), [(MEANS, 500), (MEDOIDS, 500), (MEANS, 200_000)])
def test_a_handful_of_outliers_get_the_centre_that_they_deserve(method, n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000 // n + 1, n, 2)) + rng.choice([-1, 1], (10_000 // n + 1, n, 1)) * [
        1,
        0,
    ]
    x[:, :3] = [-n if method is MEDOIDS else -(n**0.5), 0]
    assert (gkm.fit_batch(method, x).centers[:, 0] == x[:, 0]).all()


@pytest.mark.optimized
@pytest.mark.parametrize("spare", [0, -1])
def test_trimming_that_just_covers_the_outliers_of_a_large_sample(spare):
    x = blobs(100_000, 2, 2)
    x[:5000] += 1e4
    fit = gkm.fit(gkm.GeneralizedKMeans(2, n_trimmed=5000 + spare), x)
    assert (fit.centers.max() > 5000) == (spare < 0)


@pytest.mark.parametrize(("p", "k"), [(2, 3), pytest.param(40, 20, marks=pytest.mark.optimized)])
@pytest.mark.parametrize(
    ("dtype", "outlier"), [(float, -1.7e308), (float, 1e20), (np.float32, 1e37)]
)
def test_one_huge_outlier_costs_the_other_rows_nothing(p, k, dtype, outlier):
    x = blobs(30 * k, p, k, apart=10.0).astype(dtype)
    clean, tolerance = gkm.fit(gkm.GeneralizedKMeans(k), x), 1e-12 if dtype is float else 1e-5
    x = np.insert(x, 0, outlier, axis=0)
    trimmed = gkm.fit(gkm.GeneralizedKMeans(k, n_trimmed=1), x)
    isolated = gkm.fit(gkm.GeneralizedKMeans(k + 1), x)
    assert_allclose(trimmed.centers, clean.centers, atol=tolerance)
    assert_allclose(
        np.delete(isolated.centers, isolated.labels[0], 0), clean.centers, atol=tolerance
    )
    assert_allclose(isolated.objective * len(x) / (len(x) - 1), clean.objective, tolerance)


@pytest.mark.parametrize("name", ["absolute", "cauchy", "tukey"])
def test_a_robust_penalty_barely_notices_how_remote_an_outlier_is(name):
    x, method = blobs(2000, 2, 1), method_for(name, 1)
    near, far = (gkm.fit(method, np.insert(x, 0, outlier, axis=0)) for outlier in (1e9, 1e100))
    assert_allclose(far.centers, near.centers, atol=1e-8)


def test_empty_clusters_are_repaired_and_init_keeps_its_order():
    start = [[1e6, 0], [0, 0], [0, 0], [-1e300, 0]]
    for name in "squared", "absolute":
        assert set(gkm.fit(method_for(name, 4), X, init=start).labels) == {0, 1, 2, 3}
    best = gkm.fit(method_for("squared"), X)
    again = gkm.fit(method_for("squared"), X, init=best.centers[::-1])
    assert_array_equal(again.labels, 2 - best.labels)


def test_the_fit_reports_its_search():
    easy = gkm.fit(gkm.GeneralizedKMeans(2, n_starts=10), blobs(200, 2, 2, apart=50.0))
    assert (easy.n_best, easy.converged, easy.proven) == (10, True, False)
    assert gkm.fit(gkm.GeneralizedKMeans(12, n_starts=10), blobs(200, 2, 1)).n_best <= 2
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not gkm.fit(method_for("huber", max_iter=1), X).converged


def test_a_penalty_that_is_flat_at_every_row_says_so():
    with pytest.warns(RuntimeWarning, match="centres are not determined"):
        gkm.fit(gkm.GeneralizedKMeans(2, lambda r: jnp.maximum(r - 100, 0)), X)


def test_using_a_fit():
    fit, new = gkm.fit(method_for("squared", alpha=0.1), X), 5 * blobs(3000, 2, 1, apart=0.0)
    table = oracles.distances(new, fit.centers)
    assert_allclose(fit.distances(new), table, 1e-14)
    assert_allclose(fit.distances([3e300, 4e300]), [5e300] * 3)
    assert_array_equal(fit.predict(new), table.argmin(axis=1))
    assert_array_equal(fit.is_trimmed(new), table.min(axis=1) > fit.radius)
    assert_array_equal(fit.is_trimmed(X), fit.labels < 0)
    assert not gkm.fit(method_for("squared"), X).is_trimmed(new).any()

    line = gkm.fit(gkm.GeneralizedKMeans(2, n_trimmed=1), [1, 2, 3, 11, 13, 99])
    assert_array_equal(line.distances(0), [2, 12])
    assert str(line).splitlines() == [
        "Fit of k = 2 to n = 6 rows, p = 1",
        "Objective: 0.8, proven optimal",
        "Trimmed: 1 of the rows, beyond a distance of 1",
        "cluster  rows  centre",
        "-------  ----  ------",
        "0        3     2",
        "1        2     12",
    ]


@pytest.mark.parametrize(("name", "p"), [("squared", 1), ("absolute", 2), ("own", 3)])
def test_batches_and_transformations_agree(name, p):
    x = blobs(5 * 80, p, 3).reshape(5, 80, p).astype(np.float32)
    method = method_for(name, alpha=0.1)
    batch = gkm.fit_batch(method, x)
    assert_array_equal(batch.labels[3], gkm.fit(method, x[3]).labels)
    assert_array_equal(batch.is_trimmed(x[3])[3], batch.labels[3] < 0)
    routes = (
        jax.jit(jax.vmap(lambda x: gkm.fit(method, x))),
        jax.jit(lambda x: gkm.fit_batch(method, x)),
    )
    for other in (route(x) for route in routes):
        assert_allclose(other.centers, batch.centers, atol=1e-3)
        assert_array_equal(other.labels, batch.labels)

    x[0, 3], x[1, 0], x[2] = np.nan, np.inf, 4.0
    with pytest.warns(RuntimeWarning, match="3 of 5 replicates failed"):
        spoilt = gkm.fit_batch(method, x)
    assert spoilt.status.tolist() == [gkm.Status.NOT_FINITE] * 2 + [gkm.Status.TOO_FEW_VALUES, 0, 0]
    assert np.isnan(spoilt.centers[:3]).all()
    assert_array_equal(spoilt.centers[3:], batch.centers[3:])
    assert "2: success" in str(spoilt)


@pytest.mark.parametrize(
    ("n", "p", "k"), [(9000, 1, 4), (9000, 3, 3), (70_000, 2, 2), (900, 30, 20)]
)
def test_large_samples_under_jit(n, p, k):
    x, method = blobs(n, p, k).astype(np.float32), gkm.GeneralizedKMeans(k, alpha=0.001)
    inside, outside = jax.jit(lambda x: gkm.fit(method, x))(x), gkm.fit(method, x)
    assert_allclose(inside.objective, outside.objective, 1e-5)
    assert inside.converged


def test_a_batch_takes_weights():
    weights, method = np.random.default_rng(0).random((3, len(X))), method_for("cauchy", alpha=0.1)
    batch = gkm.fit_batch(method, [X] * 3, weights=weights)
    assert_allclose(batch.centers[2], gkm.fit(method, gkm.Sample(X, weights[2])).centers, 1e-8)


def test_vmap_over_alpha_trims_whole_rows():
    alphas = jnp.array([0.0, 0.07, 0.29, 0.41, 0.415])
    for x in blobs(100, 1, 2), blobs(100, 2, 2):
        fits = jax.vmap(lambda alpha, x=x: gkm.fit(gkm.GeneralizedKMeans(2, alpha=alpha), x))(
            alphas
        )
        assert (fits.labels < 0).sum(axis=1).tolist() == [0, 7, 29, 41, 41]


def test_new_numbers_compile_nothing(compilations):
    def work(alpha, count, delta, seed):
        for trimming in {"alpha": alpha}, {"n_trimmed": count}:
            method = gkm.GeneralizedKMeans(
                3, penalties.Huber(delta), **trimming, max_iter=99 + seed
            )
            gkm.fit(method, X + seed, jax.random.key(seed))
            gkm.fit_batch(method, [X + seed] * 3)

    work(0.1, 3, 1.0, 0)
    compilations.clear()
    work(np.float64(0.001), 7, 2, 1)
    assert not compilations


@pytest.mark.parametrize("name", ["huber", "absolute"])
def test_derivatives_equal_finite_differences(name):
    rng = np.random.default_rng(0)
    weights, drift, change = 1 + rng.random(len(X)), rng.normal(size=X.shape), rng.random(len(X))

    def results(t):
        penalty = penalties.Huber(1 + t) if name == "huber" else MEDOIDS.penalty
        method = gkm.GeneralizedKMeans(3, penalty, 0.1 + t / 10, tol=0.0)
        fit = gkm.fit(method, gkm.Sample(X + t * drift, weights + t * change))
        return jnp.append(fit.centers, jnp.stack([fit.objective, fit.radius]))

    with jax.enable_x64(True):
        slope = jax.jit(jax.jacrev(results))
        assert_allclose(slope(0.0), oracles.derivative(results, 0.0, 1e-4), atol=1e-7)
        assert_allclose(jax.jacfwd(slope)(0.0), oracles.derivative(slope, 0.0, 1e-4), atol=1e-6)


def test_a_contaminated_sample_and_its_local_influence():
    method, point = method_for("absolute", alpha=0.11), X[0] + 0.3

    def centers(eps):
        return gkm.fit(method, gkm.contaminate(gkm.Sample(X), point, eps)).centers

    weighted = gkm.Sample(np.vstack([X, point]), np.append(np.ones(60), 15))
    assert_allclose(centers(0.2), gkm.fit(method, weighted).centers, atol=1e-8)
    local = gkm.influence(lambda G: gkm.fit(method, G).centers, gkm.Sample(X), point, local=True)
    assert_allclose(local, (4 * centers(1e-4) - centers(2e-4) - 3 * centers(0)) / 2e-4, atol=1e-2)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("name", ["squared", "absolute"])
def test_trimming_loses_no_cluster_of_repeated_rows(name, p):
    x = np.repeat([[0.1], [0.7], [0.9]], [12, 7, 1], axis=0) * np.ones(p)
    fit = gkm.fit(method_for(name, alpha=0.2), x)
    assert_allclose(fit.centers[:, 0], [0.1, 0.7, 0.9], 1e-15)
    assert (fit.labels < 0).sum() == 4
    with pytest.raises(ValueError, match="fewer distinct values"):
        gkm.fit(method_for(name, 4, alpha=0.2), x)


@pytest.mark.parametrize("trimmed", [0, 7])
def test_the_objective_at_any_centres(trimmed):
    method, centers = method_for("huber", n_trimmed=trimmed), X[:3] + 0.5
    expected = oracles.mean_penalty(X, centers, PENALTIES["huber"][1], trimmed)
    assert_allclose(gkm.objective(method, centers, X), expected, 1e-13)
    assert_allclose(jax.jit(lambda t: gkm.objective(method, t, X))(centers), expected, 1e-5)
