"""A fit to first order: its influence at x is a linear function of some terms at x."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics import checks
from jaxgkm._numerics.staging import is_float
from jaxgkm._numerics.status import Status, first_status
from jaxgkm.distributions.elliptical import dot

if TYPE_CHECKING:
    from jaxgkm.methods.base import Fit

# These have no derivative in the terms.
_DROPPED = "objective", "unrestricted_factor"


def _require_room(terms: int, rows: int) -> None:
    what = f"the covariance of this method's {terms:,} terms"
    checks.require_memory(what, 32 * terms * (4 * terms + rows), "use fewer columns, or bootstrap")


class Scatter(NamedTuple):
    """How the terms vary."""

    covariance: Float[Array, "terms terms"]  # 0 where it is infinite
    infinite: Bool[Array, " terms"]
    rows: Float[Array, "n terms"] | None = None  # on a sample, less their mean

    @staticmethod
    def of(products: Array, mean: Float[Array, " terms"], infinite: Array) -> "Scatter":
        _require_room(len(mean), 0)
        infinite = jnp.broadcast_to(infinite, mean.shape)
        lost = infinite[None] | infinite[:, None]
        return Scatter(jnp.where(lost, 0.0, products - jnp.outer(mean, mean)), infinite)

    @staticmethod
    def of_rows(terms: Float[Array, "n terms"], masses: Float[Array, " n"]) -> "Scatter":
        _require_room(terms.shape[1], len(terms))
        counted = jnp.where(masses[:, None] > 0, terms, 0.0)
        mean = dot(masses, counted)
        covariance = dot((counted - mean[None]).T * masses[None], counted - mean[None])
        return Scatter(covariance, jnp.zeros(len(mean), bool), terms - mean[None])


class Limit(NamedTuple):
    """The influence function is `slopes` times the terms less their mean."""

    fit: "Fit"
    slopes: "Fit"  # of its real fields, along a last axis of terms
    scatter: Scatter
    status: Int[Array, ""]

    @staticmethod
    def of(shifted: Callable[[Array], "Fit"], scatter: Scatter, status: Array) -> "Limit":
        """From the fit as a function of a shift in the terms' means."""

        def parts(shift: Array) -> tuple["Fit", "Fit"]:
            fit = shifted(shift)._with(**dict.fromkeys(_DROPPED))
            return eqx.filter(fit, is_float), fit

        slopes, fit = jax.jacfwd(parts, has_aux=True)(jnp.zeros(len(scatter.infinite)))
        return Limit(
            fit, slopes, scatter, first_status((fit.status > 0, fit.status), (True, status))
        )

    def at(self, shift: Float[Array, " terms"]) -> "Fit":
        return eqx.apply_updates(self.fit, jax.tree.map(lambda a: dot(a, shift), self.slopes))


def infinite_or_failed(status: Array) -> tuple[Bool[Array, ""], Int[Array, ""]]:
    """An integral's status, with divergence set apart: it matters only if its term does."""
    infinite = status == Status.INFINITE_MEAN
    return infinite, jnp.where(infinite, 0, status)
