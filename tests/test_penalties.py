import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgkm import penalties

R = np.array([0, 1e-9, 0.5, 1.5, 2, 7])


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        (penalties.Squared(), R**2),
        (penalties.Absolute(), R),
        (penalties.Power(0.5), R**0.5),
        (penalties.Huber(1.5), np.where(R <= 1.5, R**2 / 2, 1.5 * (R - 0.75))),
        (penalties.Cauchy(2), np.log1p(R**2 / 4)),
        (penalties.Tukey(2), 4 / 6 * (1 - (1 - np.minimum(R / 2, 1) ** 2) ** 3)),
        (penalties.Custom(jnp.sqrt), R**0.5),
    ],
)
def test_values(penalty, expected):
    assert_allclose(penalty(R), expected, atol=1e-17)


@pytest.mark.parametrize(
    ("function", "kinks"),
    [
        (jnp.log1p, []),
        (lambda r: jnp.minimum(r**2, 9.0), [3]),
        (lambda r: optax.huber_loss(r, delta=0.7), [0.7]),
        (lambda r: jax.nn.relu(r - 0.25) + jnp.clip(r, 1.0, 2.0), [0.25, 1, 2]),
    ],
)
def test_a_function_s_kinks_are_found(function, kinks):
    with jax.enable_x64(True):
        found = np.array(penalties.Custom(function).kinks)
    assert_allclose(np.unique(found[found > 0].round(12)), kinks)
