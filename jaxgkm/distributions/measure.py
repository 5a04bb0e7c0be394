"""The flat form that every distribution takes inside compiled code: densities plus atoms."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxgkm._numerics.derivatives import implicit_roots
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.precision import machine_epsilon, working_dtype
from jaxgkm._numerics.roots import bisect, from_table
from jaxgkm._numerics.sorting import argsort

# Up to this many points or atoms, comparing all pairs is faster than sorting.
_FEW = 16


def _nothing() -> Array:
    return jnp.zeros(0, working_dtype())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Measure:
    """Weighted components with a density, and weighted points. The total may be less than 1.

    Components of one family are stacked, so that compiling takes no longer for more of them. They
    are `Family`s on the line, where a point is a number, and otherwise `Elliptical`s. What needs
    an order, from `cumulative` on, is for the line alone.
    """

    stacks: tuple[tuple[Float[Array, " c"], Any], ...] = ()
    atoms: Float[Array, "a *p"] = field(default_factory=_nothing)
    masses: Float[Array, " a"] = field(default_factory=_nothing)

    @staticmethod
    def mix(terms: Iterable[tuple[ArrayLike, "Measure"]]) -> "Measure":
        """Σ weight · measure."""
        by_family: dict[Hashable, list] = {}
        atoms, masses = [], []
        for weight, measure in terms:
            scaled = measure.scaled(weight)
            for weights, family in scaled.stacks:
                leaves, form = jax.tree.flatten(family)
                kind = form, *(leaf.shape[1:] for leaf in leaves)
                by_family.setdefault(kind, []).append((weights, family))
            if scaled.atoms.size:
                atoms.append(scaled.atoms)
                masses.append(scaled.masses)
        stacks = [jax.tree.map(lambda *a: jnp.concatenate(a), *s) for s in by_family.values()]
        return Measure(
            tuple(stacks), *(jnp.concatenate(a or [_nothing()]) for a in (atoms, masses))
        )

    @staticmethod
    def of(law: Any) -> "Measure":
        """One component, of weight 1."""
        return Measure(((jnp.ones(1), jax.tree.map(lambda a: jnp.asarray(a)[None], law)),))

    @property
    def dimension(self) -> int:
        points = getattr(self.stacks[0][1], "loc", self.atoms) if self.stacks else self.atoms
        return points.shape[1] if points.ndim > 1 else 1

    def each(self, function: Callable[..., PyTree], *tables: PyTree) -> PyTree:
        """`function` of each component with a density and its row of each table, stacked."""
        ends = np.cumsum([0, *(len(weights) for weights, _ in self.stacks)])
        results = [
            jax.vmap(function)(laws, *jax.tree.map(itemgetter(slice(first, last)), tables))
            for (_, laws), first, last in zip(self.stacks, ends, ends[1:], strict=False)
        ]
        return jax.tree.map(lambda *a: jnp.concatenate(a), *results)

    @property
    def weights(self) -> Float[Array, " c"]:
        return jnp.concatenate([_nothing(), *(weights for weights, _ in self.stacks)])

    @property
    def total(self) -> Float[Array, ""]:
        return self.weights.sum() + self.masses.sum()

    @property
    def scale(self) -> Float[Array, ""]:
        """The spread of the narrowest component."""
        return self.each(lambda family: family._spread).min()

    @property
    def origin(self) -> Float[Array, "*p"]:
        """A point to measure from, so that a model far from 0 keeps its digits; otherwise 0."""
        if not self.stacks:
            return jnp.zeros(self.atoms.shape[1:], working_dtype())
        median = self.each(lambda family: family._median)[jnp.argmax(self.weights)]
        return jax.lax.stop_gradient(jnp.where(jnp.abs(median) > 8 * self.scale, median, 0.0))

    def scaled(self, factor: Any) -> "Measure":
        stacks = tuple((factor * weights, family) for weights, family in self.stacks)
        return Measure(stacks, self.atoms, factor * self.masses)

    def shifted(self, by: Array) -> "Measure":
        stacks = tuple((w, jax.vmap(lambda law: law._shifted(by))(laws)) for w, laws in self.stacks)
        return Measure(
            stacks, self.atoms + by[None] if self.atoms.size else self.atoms, self.masses
        )

    def log_density(self, x: Float[Array, "m *p"]) -> Float[Array, " m"]:
        terms = self.each(lambda family: family._log_density(x))
        return jax.nn.logsumexp(terms + jnp.log(self.weights)[:, None], axis=0)

    def density(self, x: Float[Array, "m *p"]) -> Float[Array, " m"]:
        terms = self.each(lambda family: family._log_density(x))
        return (jnp.exp(terms) * self.weights[:, None]).sum(axis=0)

    def cumulative(self, points: int) -> Callable[[Array], tuple[Array, Array]]:
        """Return x ↦ (whole, tails), whose sum is the mass up to each of that many points x.

        `whole` counts the atoms and the components that x has passed the median of, and `tails`
        corrects it. Apart, they keep small masses exact on both sides and between components.
        """
        atom_mass = self._atom_mass(points)

        def at(x: Array) -> tuple[Array, Array]:
            if not self.stacks:
                return atom_mass(x), jnp.zeros_like(x)
            infinite = jnp.isinf(x)
            passed, tails = self.each(lambda family: family._tail(jnp.where(infinite, 0.0, x)))
            passed = jnp.where(infinite[None], x[None] > 0, passed)
            tails = jnp.where(infinite[None], 0.0, tails)
            weights = self.weights[:, None]
            return atom_mass(x) + (weights * passed).sum(axis=0), (weights * tails).sum(axis=0)

        return at

    def _atom_mass(self, points: int) -> Callable[[Array], Array]:
        if min(points, self.atoms.size) <= _FEW:
            return lambda x: ((self.atoms[None] <= x[:, None]) * self.masses[None]).sum(axis=1)
        order = argsort(self.atoms)
        atoms, below = (
            self.atoms[order],
            jnp.cumulative_sum(self.masses[order], include_initial=True),
        )
        return lambda x: below[jnp.searchsorted(atoms, x, side="right")]

    def between(self, cutoffs: Float[Array, " c"]) -> Float[Array, " c+1"]:
        """The mass of each interval that sorted `cutoffs` leave, closed on the right."""
        whole, tails = materialized(self.cumulative(cutoffs.size + 1)(jnp.append(cutoffs, np.inf)))
        return jnp.diff(whole, prepend=0.0) + jnp.diff(tails, prepend=0.0)

    def find_quantiles(self, q: Float[Array, " m"]) -> Float[Array, " m"]:
        """The least x with a share q of the mass at or below it, without derivatives."""
        if self.weights.size == 1 and not self.atoms.size:
            latent = self.each(lambda family: family._latent_quantile(q))
            if latent is not None:
                return self.each(lambda family: family._position(latent[0]))[0]
        cumulative = self.cumulative(64 * q.size)
        # Rounding in a sum of masses must not move a quantile on to the next atom.
        target = q * self.total * (1 - 8 * machine_epsilon() * (self.atoms.size > 1))

        def reached(x: Array) -> Array:
            whole, tails = cumulative(x)
            return (whole - target) + tails >= 0

        def bisected() -> Array:
            return bisect(reached, jnp.full_like(q, -np.inf), jnp.full_like(q, np.inf))

        if self.atoms.size or q.size <= _FEW:
            x = bisected()
        else:
            x, found = from_table(cumulative, self._grid(q.size), target)
            found |= (q == 0) | (q == 1)
            x = jax.lax.cond(found.all(), lambda: x, lambda: jnp.where(found, x, bisected()))
        # The CPU takes subnormal numbers for 0, so bisection overshoots an atom there.
        x = jnp.where(x == 0, 0.0, x)
        low, high = self.support
        x = jnp.where(q == 0, low, jnp.where(q == 1, high, x))
        return jnp.where(jnp.isnan(sum(cumulative(x)) + q), np.nan, x)

    def _grid(self, count: int) -> Float[Array, " g"]:
        """Sorted points that follow every component, for about that many quantiles."""
        parts = int(np.clip(count // (32 * self.weights.size), 4, 32))

        def points(family: Any) -> Array:
            knots = family._knots()
            return family._position(jnp.linspace(knots[:-1], knots[1:], parts, False).ravel())

        stacks = jax.lax.stop_gradient(self.stacks)
        return jnp.sort(jnp.concatenate([jax.vmap(points)(laws).ravel() for _, laws in stacks]))

    @property
    def support(self) -> tuple[Array, Array]:
        ends, masses = self.atoms, self.masses
        if self.stacks:
            limits = self.each(lambda family: family._position(jnp.array([-np.inf, np.inf])))
            ends = jnp.concatenate([ends, limits.ravel()])
            masses = jnp.concatenate([masses, jnp.repeat(self.weights, 2)])
        return ends.min(where=masses > 0, initial=np.inf), ends.max(
            where=masses > 0, initial=-np.inf
        )

    def follow_atoms(self, x: Float[Array, "m *p"]) -> tuple[Array, Array]:
        """Whether each x is on an atom that has mass, and x with that atom's derivatives."""
        if not self.atoms.size:
            return jnp.zeros(len(x), bool), x
        if x.ndim > 1:
            atoms = self.atoms.reshape(1, -1, x.shape[1])
            on = (atoms == x[:, None]).all(axis=2) & (self.masses > 0)[None]
            return on.any(axis=1), jnp.where(
                on.any(axis=1)[:, None], atoms[0, on.argmax(axis=1)], x
            )
        atoms = jnp.where(self.masses > 0, self.atoms, np.inf)
        order = argsort(atoms)
        index = order[jnp.minimum(jnp.searchsorted(atoms[order], x), atoms.size - 1)]
        on_atom = (atoms[index] == x) & jnp.isfinite(x)
        return on_atom, jnp.where(on_atom, self.atoms[index], x)

    def differentiable_quantiles(self, q: Array, x: Array, pinned: Array, pins: Array) -> Array:
        """Give the quantiles `x` their derivatives; those `pinned` to an atom follow `pins`."""
        cumulative = self.cumulative(q.size)
        fixed = pinned | jnp.isinf(x)
        pins = jnp.where(pinned, pins, 0.0)

        def equations(x: Array) -> Array:
            return jnp.where(fixed, x - pins, sum(cumulative(x)) - q)

        return implicit_roots(equations, x)

    @property
    def median(self) -> Float[Array, ""]:
        """Without derivatives; NaN if there is no mass."""
        if self.weights.size == 1 and not self.atoms.size:
            return jax.lax.stop_gradient(self.each(lambda family: family._median)[0])
        # Between two atoms it is their midpoint.
        median = (self.find_quantiles(0.5 + jnp.array([0, 8 * machine_epsilon()])) / 2).sum()
        return jnp.where(self.total > 0, median, np.nan)
