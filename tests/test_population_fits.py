import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from models import MEANS, MEDOIDS, normals
from numpy.testing import assert_allclose

import jaxgkm as gkm
from jaxgkm import penalties

# Each penalty, with the same in NumPy and its kinks.
PENALTIES = {
    "squared": (penalties.Squared(), np.square, []),
    "absolute": (penalties.Absolute(), np.abs, []),
    "concave": (penalties.Power(0.5), np.sqrt, []),
    "nearly absolute": (penalties.Power(1.2), lambda r: r**1.2, []),
    "quartic": (penalties.Power(4), lambda r: r**4, []),
    "cauchy": (penalties.Cauchy(0.3), lambda r: np.log1p((r / 0.3) ** 2), []),
    "tukey": (penalties.Tukey(1), lambda r: (1 - (1 - np.minimum(r, 1) ** 2) ** 3) / 6, [1]),
    "capped": (lambda r: jnp.minimum(r**2, 4.0), lambda r: np.minimum(r**2, 4), [2]),
}


def random_model(rng):
    components = [gkm.Normal(rng.normal(0, 3), np.exp(rng.normal(0, 0.7))) for _ in range(3)]
    F = gkm.Mixture(components, rng.dirichlet([2, 2, 2]))
    return gkm.contaminate(F, rng.normal(0, rng.choice([2, 20])), rng.choice([0.003, 0.05, 0.25]))


@pytest.mark.parametrize("name", PENALTIES)
def test_no_general_optimiser_does_better(name):
    penalty, omega, kinks = PENALTIES[name]
    rng = np.random.default_rng(0)
    for F in (random_model(rng) for _ in range(6)):
        fit = gkm.fit(gkm.GeneralizedKMeans(2, penalty), F)
        assert_allclose(fit.objective, oracles.objective(F, omega, fit.centers[:, 0], kinks), 1e-8)
        rival = oracles.objective(F, omega, oracles.rough_optimum(F, omega), kinks)
        assert fit.objective <= rival * (1 + 1e-9)


@pytest.mark.parametrize(
    ("method", "before", "after"), [(MEANS, 12.9, 13.1), (MEDOIDS, 52.4, 52.6)]
)
def test_breakdown_comes_where_it_should(method, before, after):
    assert gkm.fit(method, gkm.contaminate(normals(), before, 0.01)).centers[1, 0] < 2
    assert gkm.fit(method, gkm.contaminate(normals(), after, 0.01)).centers[1, 0] > 12


@pytest.mark.parametrize("method", [MEANS, MEDOIDS])
def test_an_extreme_outlier_takes_one_centre_and_leaves_the_other_exact(method):
    fit = gkm.fit(method, gkm.contaminate(normals(shift=0.1), -1e15, 1e-3))
    assert_allclose(fit.centers[:, 0], [-1e15, 0.1], rtol=1e-12)


@pytest.mark.parametrize("method", [MEANS, MEDOIDS])
@pytest.mark.parametrize("x", [1e-3, 0.03])
def test_an_atom_by_the_cutoff_joins_the_nearer_centre(method, x):
    assert gkm.fit(method, gkm.contaminate(normals(), x, 0.002)).centers.mean() < 0


def test_an_outlier_of_no_mass_changes_nothing():
    clean, fit = gkm.fit(MEANS, normals()), gkm.fit(MEANS, gkm.contaminate(normals(), 1e200, 0.0))
    assert_allclose(
        np.append(fit.centers, fit.objective), np.append(clean.centers, clean.objective)
    )


def test_many_atoms_by_the_cutoff():
    atoms = np.random.default_rng(1).normal(0, 0.3, 40)
    F = gkm.contaminate(normals(), gkm.Sample(atoms), 0.3)
    local = [gkm.fit(MEANS, F, init=[c - 1, c + 1]).objective for c in np.linspace(-0.5, 0.5, 200)]
    assert len(np.unique(np.round(local, 9))) > 1
    assert gkm.fit(MEANS, F).objective <= min(local) + 1e-12


def test_a_median_sticks_to_an_atom_and_follows_it():
    def left_center(x):
        return gkm.fit(MEDOIDS, gkm.contaminate(normals(), x, 0.25)).centers[0, 0]

    assert left_center(-0.5) == -0.5
    assert jax.grad(left_center)(-0.5) == 1


def test_the_symmetric_solution_is_not_assumed():
    groups = [gkm.Mixture([gkm.Normal(m, 1), gkm.Normal(m, 10)], [0.9, 0.1]) for m in (-1, 1)]
    with pytest.warns(RuntimeWarning, match="tie") as caught:
        fit = gkm.fit(MEANS, gkm.Mixture(groups))
    assert caught[0].filename == __file__
    assert fit.status == gkm.Status.TIED
    assert_allclose(np.sort(abs(fit.centers[:, 0])), [0.348, 12.094], atol=1e-3)


def test_a_median_in_an_empty_gap_is_reported():
    F = gkm.Mixture([gkm.Normal(0), gkm.Normal(40), gkm.Normal(1000)], [0.25, 0.25, 0.5])
    with pytest.warns(RuntimeWarning, match="flat"):
        assert gkm.fit(MEDOIDS, F).status == gkm.Status.SINGULAR


@pytest.mark.parametrize("method", [MEANS, MEDOIDS])
@pytest.mark.parametrize(("shift", "scale"), [(1e8, 1.0), (0.0, 1e-9), (-3e9, 1e6)])
def test_shifting_and_rescaling_carry_through(method, shift, scale):
    F, G = normals(0.3), normals(0.3, 2 * scale, scale, shift)
    base, moved = gkm.fit(method, F), gkm.fit(method, G)
    assert_allclose((moved.centers - shift) / scale, base.centers, atol=2e-8)
    assert_allclose(gkm.error_rate(moved, G), gkm.error_rate(base, F), atol=1e-8)


def test_a_function_with_a_kink_equals_the_built_in_penalty():
    mine = gkm.GeneralizedKMeans(2, lambda r: optax.huber_loss(r, delta=0.8))
    built_in = gkm.GeneralizedKMeans(2, penalties.Huber(0.8))
    assert_allclose(
        gkm.fit(mine, normals(0.3)).centers, gkm.fit(built_in, normals(0.3)).centers, 1e-12
    )


def test_init_runs_once_and_keeps_its_order():
    F = gkm.contaminate(normals(), 14.0, 0.01)
    assert gkm.fit(MEANS, F).centers[1, 0] > 12
    assert 1 < gkm.fit(MEANS, F, init=[1.0, -1.0]).centers[0, 0] < 2


def test_an_unfinished_search_warns():
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not gkm.fit(gkm.GeneralizedKMeans(2, max_iter=1), normals(), init=[0, 5]).converged


@pytest.mark.parametrize("method", [MEANS, MEDOIDS])
def test_the_objective_s_hessian_has_the_boundary_and_kink_terms(method):
    F = normals()
    t = gkm.fit(method, F).centers[:, 0]
    f = F.pdf(np.array([t[0], 0.0]))
    a, b = (1.0, t[1] * f[1]) if method is MEANS else (2 * f[0], f[1] / 2)
    with jax.enable_x64(True):
        hessian = jax.hessian(lambda t: gkm.objective(method, t, F))(t)
    assert_allclose(hessian, [[a - b, -b], [-b, a - b]], 1e-10)


def test_objective_takes_any_k_and_order():
    t, F = [2.0, -1.0, 0.5], normals(0.3)
    expected = oracles.expectation(F, lambda y: np.min([(y - c) ** 2 for c in t], 0), [-0.25, 1.25])
    assert_allclose(gkm.objective(gkm.GeneralizedKMeans(3), t, F), expected, 1e-10)
    assert_allclose(gkm.objective(MEDOIDS, [0, 10], [1, 2, 7]), 2)
