import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import MEANS, MEDOIDS, centers, error_on, normals, training_error
from numpy.testing import assert_allclose
from scipy import stats

import jaxgkm as gkm
from jaxgkm import analytic, penalties
from jaxgkm.methods import population

X = np.linspace(-4, 4, 12)


def test_textbook_functionals():
    def functionals(G):
        mean = G.expect(lambda x: x)
        low, high = G.quantile(0.1), G.quantile(0.9)
        return {
            "mean": mean,
            "variance": G.expect(lambda x: (x - mean) ** 2),
            "quantile": high,
            "trimmed": G.expect(lambda x: x * (x > low) * (x <= high), [low, high]) / 0.8,
        }

    first, z = gkm.influence(functionals, gkm.Normal(), X), stats.norm.ppf(0.9)
    assert_allclose(first["mean"], X)
    assert_allclose(first["variance"], X**2 - 1)
    assert_allclose(first["quantile"], (0.9 - (z >= X)) / stats.norm.pdf(z))
    assert_allclose(first["trimmed"], np.clip(X, -z, z) / 0.8)
    assert_allclose(gkm.influence(functionals, gkm.Normal(), X, order=2)["variance"], -2 * X**2)


def test_a_penalty_of_the_user_s_own():
    method, F = gkm.GeneralizedKMeans(2, lambda r: jnp.sqrt(1 + r**2) - 1), normals(0.3)
    assert_allclose(gkm.influence(centers(method), F, 3.0)[:, 0], [2.219353, 3.833715], atol=1e-6)
    second = gkm.influence(error_on(normals(), method), normals(), [3.0], order=2)
    assert_allclose(second, [2.579766], atol=1e-6)


@pytest.mark.parametrize(
    "penalty",
    [
        penalties.Absolute(),
        penalties.Tukey(3),
        penalties.Power(0.7),
        lambda r: jnp.minimum(r**2, 6.0),
    ],
    ids=["absolute", "tukey", "concave", "capped"],
)
def test_both_orders_equal_the_formulas(penalty):
    method, F = gkm.GeneralizedKMeans(2, penalty), normals(0.4, 3.0)
    for order in 1, 2:
        formula = analytic.center_influence(method, F, X, order)
        assert_allclose(gkm.influence(centers(method), F, X, order), formula, 1e-6, 1e-7)


def test_a_whole_fit_and_a_penalty_that_depends_on_the_distribution():
    def adaptive(G):
        return gkm.fit(gkm.GeneralizedKMeans(2, penalties.Huber(G.quantile(0.8))), G)

    F, h = normals(0.3), 1e-6
    result = gkm.influence(adaptive, F, 3.0)
    moved, clean = adaptive(gkm.contaminate(F, 3.0, h)), adaptive(F)
    assert result.status is None
    assert_allclose(result.centers, (moved.centers - clean.centers) / h, 1e-4)
    assert_allclose(result.objective, (moved.objective - clean.objective) / h, 1e-4)


@pytest.mark.parametrize(("method", "x", "eps"), [(MEDOIDS, -0.5, 0.25), (MEANS, -40.0, 0.05)])
def test_at_a_model_with_a_centre_on_an_atom(method, x, eps):
    F, points, h = gkm.contaminate(normals(), x, eps), np.array([-45.0, -2.0, 3.0]), 1e-7
    moved = [gkm.fit(method, gkm.contaminate(F, point, h)).centers for point in points]
    expected = (moved - gkm.fit(method, F).centers) / h
    assert_allclose(gkm.influence(centers(method), F, points), expected, 1e-4, 1e-6)


def test_a_remote_model():
    result = gkm.influence(training_error(MEDOIDS), normals(0.3, shift=1e8), 1e8 + X, group=0)
    assert_allclose(
        result, analytic.training_error_influence(MEDOIDS, normals(0.3), X, 0), atol=1e-6
    )


def test_the_search_runs_once_for_a_long_curve(monkeypatch):
    calls, search = [], population._find_optimum
    monkeypatch.setattr(
        population, "_find_optimum", lambda *a: calls.append(search(*a)) or calls[-1]
    )
    x = np.linspace(-4, 4, 3000)
    result = gkm.influence(centers(MEANS), normals(), x)
    assert len(calls) == 1
    assert not isinstance(calls[0].z, jax.core.Tracer)
    assert_allclose(result, analytic.center_influence(MEANS, normals(), x), atol=1e-10)


def test_a_sample_needs_local():
    sample = gkm.Sample([0, 1, 2, 10, 12])
    with pytest.raises(ValueError, match="local=True"):
        gkm.influence(centers(MEANS), sample, 4.0)
    assert_allclose(gkm.influence(centers(MEANS), sample, 4.0, local=True)[:, 0], [3 / 0.6, 0])


def test_there_is_no_influence_at_a_tie():
    F = gkm.Mixture([gkm.Normal(m) for m in (-10, 0, 10)])
    with pytest.raises(ValueError, match=r"no influence function.*tie"):
        gkm.influence(centers(MEANS), F, X)


def test_an_unnamed_moving_jump_is_reported():
    def lower_half(G):
        median = G.quantile(0.5)
        return G.expect(lambda x: x <= median)

    with pytest.raises(ValueError, match="breaks"):
        gkm.influence(lower_half, gkm.Normal(), X)
