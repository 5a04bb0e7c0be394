"""A method's estimating equations under a distribution, in one flat vector z.

They see the distribution only through the sums of some terms: the kept mass, a loss, and then
whatever the method needs. A trimming radius, if there is one, comes last in z.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxgkm.distributions import Distribution
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.integrals import over_atoms
from jaxgkm.distributions.measure import Measure
from jaxgkm.methods.base import Fit
from jaxgkm.methods.trimming import kept_shares


class Sums(NamedTuple):
    """For each component with a density."""

    value: Float[Array, "components terms"]
    size: Float[Array, "components terms"]
    noise: Float[Array, ""]  # the error, as a share of the size
    status: Int[Array, ""]
    levels: PyTree = None  # of the rules in space


class Optimum(NamedTuple):
    """What a search leaves, for derivatives to start from."""

    z: Float[Array, " z"]
    stuck: Bool[Array, " k"]  # held by an atom
    pinned: Bool[Array, ""]  # the trimming radius ends on an atom
    junction: Bool[Array, ""]
    noise: Float[Array, ""]
    levels: PyTree
    fit: Fit
    frame: PyTree = None  # anything else that the equations are built from


class Equations(ABC):
    """They live in compiled code."""

    free: int  # the length of z without the radius

    def __init__(
        self,
        F: Distribution,
        k: int,
        alpha: Any,
        trims: bool,
        origin: Array,
        scramble: ArrayLike | None,
    ) -> None:
        self.shape, self.alpha, self.trims = (k, F.dimension), alpha, trims
        self.scramble, self.perturbed = scramble, F._is_perturbed
        # Centres and points are measured from here, so that a remote model keeps its digits.
        self.measure, self.clean = (G._measure().shifted(-origin) for G in (F, F._unperturbed))
        self.origin = origin.reshape(1, -1)

    @abstractmethod
    def distances(self, z: Array, x: Float[Array, "m *p"]) -> Float[Array, " m"]:
        """A point is trimmed if this is beyond the radius."""

    @abstractmethod
    def kept_terms(self, z: Array, x: Array, shares: Array | None) -> Float[Array, "m terms"]:
        """At points of which those shares are kept, or all."""

    @abstractmethod
    def smooth(self, z: Float[Array, " z"], accuracy: ArrayLike | None = None) -> Sums:
        """The part of the sums that comes from densities."""

    @abstractmethod
    def near(self, optimum: Optimum, order: int) -> Callable[[Array], Array]:
        """z ↦ the value of `smooth`, for that many derivatives at the optimum."""

    @abstractmethod
    def products(self, z: Array) -> tuple[Float[Array, "terms terms"], Int[Array, ""]]:
        """The integral over the densities of each product of two terms, of which the loss counts
        as 0; and its status."""

    @abstractmethod
    def balance(self, z: Array, sums: Array) -> tuple[Float[Array, ""], Float[Array, " free"]]:
        """The objective to minimise, and the equations."""

    @abstractmethod
    def as_fit(self, z: Array, sums: Array, status: Array) -> Fit: ...

    @abstractmethod
    def steps(self, z: Array) -> Float[Array, "z z"]:
        """As columns, changes in z that each move a boundary by about its cluster's spread."""

    def pins(self, optimum: Optimum) -> tuple[Bool[Array, " z"], Float[Array, " z"]]:
        """Which parameters follow an atom and solve no equation; and where those are."""
        return jnp.zeros(optimum.z.shape, bool), optimum.z

    def radius(self, z: Float[Array, " z"]) -> Float[Array, ""] | None:
        return z[-1] if self.trims else None

    def terms_at(self, z: Array, x: Float[Array, "m *p"]) -> Float[Array, "m terms"]:
        return self.kept_terms(z, x, self.distances(z, x) <= z[-1] if self.trims else None)

    def sums(
        self, smooth: Float[Array, " terms"], z: Array, pinned: Bool[Array, ""], measure: Measure
    ) -> tuple[Float[Array, " terms"], Float[Array, " z-free"]]:
        """With the atoms' part; and any equation for the radius.

        With `pinned`, the radius ends on an atom, of which a part is kept.
        """
        shares, edge = None, jnp.zeros(0)
        if self.trims:
            distances, room = self.distances(z, measure.atoms), 1 - self.alpha - smooth[0]
            shares, edge = kept_shares(distances, measure.masses, z[-1], room, pinned)
        if measure.atoms.size:
            smooth += over_atoms(measure, lambda x: self.kept_terms(z, x, shares))
        return smooth, edge

    def total(
        self, smooth: Float[Array, "components terms"], z: Array, pinned: Array, measure: Measure
    ) -> tuple[Float[Array, ""], Float[Array, " z"]]:
        """The objective, and all the equations."""
        sums, edge = self.sums(dot(measure.weights, smooth), z, pinned, measure)
        objective, equations = self.balance(z, sums)
        return objective, jnp.append(equations, edge)


def in_shares(shares: Array | None, terms: Float[Array, "m terms"]) -> Float[Array, "m terms"]:
    """A point that is trimmed counts for nothing, even if its terms overflow."""
    return (
        terms if shares is None else jnp.where(shares[:, None] == 0, 0.0, shares[:, None] * terms)
    )


def without_radius(jacobian: Float[Array, "z z"], free: int) -> tuple[Array, Array]:
    """Minus the Jacobian in the free parameters, as the radius follows them; and how it does."""
    follow = -jacobian[free:, :free] / jnp.diag(jacobian)[free:, None]
    return -jacobian[:free, :free] - dot(jacobian[:free, free:], follow), follow
