"""One battery for every kind of distribution, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from models import normals
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxgkm as gkm

NESTED = gkm.Mixture(
    [
        gkm.Mixture([gkm.Normal(-3, 0.01), gkm.StudentT(5, 0, 2)], [0.2, 0.8]),
        gkm.LogNormal(0, 1, 1),
    ],
    [0.4, 0.6],
)
SMOOTH = {
    "normal": gkm.Normal(0.1, 2),
    "student": gkm.StudentT(3, -1, 0.5),
    "nearly normal student": gkm.StudentT(400),
    "lognormal": gkm.LogNormal(0.3, 0.8, -2),
    "nested": NESTED,
    "contaminated by a law": gkm.contaminate(normals(), gkm.Normal(30, 5), 0.1, group=1),
}
ALL = SMOOTH | {
    "contaminated by a point": gkm.contaminate(normals(0.3), 0.5, 0.2),
    "sample": gkm.Sample([3, -1, 0, 0, 7], weights=[1, 2, 1, 3, 0]),
}
X = np.array([-50, -3.001, -1.5, 0, 1e-9, 0.5, 1.2, 4, 60])


@pytest.mark.parametrize("F", ALL.values(), ids=ALL)
class TestEveryDistribution:
    def test_cdf(self, F):
        assert_allclose(F.cdf(X), oracles.cdf(F, X), rtol=1e-10, atol=1e-300)
        assert_allclose(F.cdf([-np.inf, np.inf]), [0, 1])

    def test_quantile_is_the_least_point_that_reaches_q(self, F):
        q = np.array([1e-9, 0.01, 0.3, 0.5, 0.55, 0.9, 0.999])
        x = F.quantile(q)
        assert (oracles.cdf(F, x + 1e-9) >= q).all()
        assert (oracles.cdf(F, x - 1e-9) < q).all()

    def test_expect(self, F):
        for f, breaks in [
            (lambda x: x**2, []),
            (lambda x: abs(x - 0.7) ** 0.5 * (x > -1), [-1, 0.7]),
        ]:
            assert_allclose(F.expect(f, breaks), oracles.expectation(F, f, breaks), rtol=1e-9)

    def test_sample_follows_the_cdf(self, F):
        x = np.sort(F.sample(jax.random.key(1), 100_000).x)
        empirical = np.searchsorted(x, x, side="right") / len(x)
        assert abs(empirical - oracles.cdf(F, x)).max() < 1.7 / len(x) ** 0.5


@pytest.mark.parametrize("F", SMOOTH.values(), ids=SMOOTH)
def test_density(F):
    expected = sum(w * law.pdf(X) for w, law in oracles.scipy_parts(F))
    assert_allclose(F.pdf(X), expected, rtol=1e-10, atol=1e-300)


def test_samples_carry_their_groups():
    F = gkm.Mixture([gkm.Mixture([gkm.Normal(-90), gkm.Normal(90)]), gkm.Normal(0)], [0.3, 0.7])
    sample = gkm.contaminate(gkm.contaminate(F, 20.0, 0.1, 1), -20.0, 0.1).sample(
        jax.random.key(0), 20_000
    )
    assert_array_equal(sample.groups, np.select([abs(sample.x) > 50, sample.x == -20], [0, -1], 1))
    assert_allclose((sample.groups == 0).mean(), 0.3 * 0.81, atol=0.012)


def test_quantile_edges():
    assert_array_equal(gkm.Normal().quantile([0, 1]), [-np.inf, np.inf])
    assert_array_equal(gkm.LogNormal(shift=2).quantile([0, 1]), [2, np.inf])
    assert_allclose(
        gkm.Normal().quantile([1e-200, 1 - 2**-50]), stats.norm.ppf([1e-200, 1 - 2**-50])
    )
    assert abs(normals(delta=40).quantile(0.5)) < 1e-12


def test_sample_quantiles_match_numpy():
    x, q = np.random.default_rng(0).normal(size=100).round(1), np.arange(9) / 8
    assert_array_equal(gkm.Sample(x).quantile(q), np.quantile(x, q, method="inverted_cdf"))
    assert_array_equal(gkm.Sample(np.arange(10)).quantile([0.1, 0.3, 0.7]), [0, 2, 6])


def test_expect_takes_pytrees_and_heavy_tails():
    moments = gkm.StudentT(2.2).expect(lambda x: {"powers": jnp.stack([x**0, x, x**2])})
    assert_allclose(moments["powers"], [1, 0, 11], atol=1e-9)
    assert_allclose(gkm.LogNormal(1, 1, 5).expect(lambda x: jnp.log(x - 5)), 1)
    assert_allclose(gkm.LogNormal(0, 2.5).expect(lambda x: x**2), np.exp(12.5))


@pytest.mark.parametrize("edge", [0.0, 1e-3, 0.77, 1.5, 6.0])
def test_an_unnamed_jump_is_reported(edge):
    with pytest.raises(ValueError, match="breaks"):
        gkm.Normal().expect(lambda x: x > edge)
    assert_allclose(gkm.Normal().expect(lambda x: x > edge, [edge]), stats.norm.sf(edge))


def test_an_unnamed_jump_is_nan_under_jit():
    assert np.isnan(jax.jit(lambda edge: gkm.Normal().expect(lambda x: x > edge))(0.3))


@pytest.mark.parametrize("edge", [0.0, 0.75, 1.5, 0.123])
def test_a_break_carries_mass_even_on_a_knot(edge):
    def below(c):
        return gkm.Normal().expect(lambda x: x <= c, [c])

    with jax.enable_x64(True):
        assert_allclose(jax.grad(below)(edge), stats.norm.pdf(edge))
        assert_allclose(jax.hessian(below)(edge), -edge * stats.norm.pdf(edge), atol=1e-10)


@pytest.mark.parametrize("df", [0.1, 1, 2.5, 8, 11.6, 30, 61, 1e3, 1e9])
def test_student_tails_keep_their_digits(df):
    x = -np.concatenate([np.linspace(0, 30, 601), np.geomspace(1e-9, 1e20, 200)])
    # At df = 1, SciPy's t loses digits near 0 and its Cauchy does not.
    law = stats.cauchy() if df == 1 else stats.t(df)
    assert_allclose(gkm.StudentT(df).cdf(x), law.cdf(x), rtol=2e-11, atol=1e-290)


def test_student_cdf_derivatives():
    with jax.enable_x64(True):
        assert_allclose(jax.grad(gkm.StudentT(3).cdf)(0.0), stats.t.pdf(0, 3))
        for x, df in (1.3, 3.0), (-5.0, 3.0), (-4.0, 40.0), (0.0, 2.0):
            expected = oracles.derivative(lambda df, x=x: stats.t.cdf(x, df), df, 1e-3)
            assert_allclose(jax.grad(lambda df, x=x: gkm.StudentT(df).cdf(x))(df), expected, 1e-8)


def test_a_changed_closure_is_seen_and_compiles_nothing(compilations):
    settings = {"shift": 1.0}

    def f(x):
        return x + settings["shift"]

    assert_allclose(gkm.Normal().expect(f), 1)
    compilations.clear()
    settings["shift"] = 2.5
    assert_allclose(gkm.Normal().expect(f), 2.5)
    assert not compilations


@pytest.mark.parametrize(
    "F",
    [
        *(gkm.StudentT(df, 1e3, 0.1) for df in (0.3, 4.5, 500.0)),
        gkm.Mixture([gkm.Normal(-9, 1), gkm.Normal(9, 1)]),
        gkm.Mixture([gkm.Normal(-1e6, 1e-3), gkm.Normal(90, 1)]),
        gkm.Mixture([gkm.LogNormal(0, 2), gkm.Normal(5, 0.01)], [0.9, 0.1]),
    ],
)
def test_many_quantiles_by_newton_equal_a_few_by_bisection(F):
    tails = np.geomspace(1e-15, 0.01, 30)
    q = np.r_[0, 1, 0.5, 1e-80, tails, 1 - tails, np.random.default_rng(0).random(192)]
    few = jax.jit(lambda F, q: jax.lax.map(F.quantile, q))
    with jax.enable_x64(True):
        expected = few(F, q)
    assert_allclose(F.quantile(q), expected, 1e-11, 1e-12)
