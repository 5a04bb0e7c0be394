"""Regions that quadratic costs mark out, and where a line enters and leaves one."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgkm._numerics.derivatives import derivative
from jaxgkm._numerics.modules import Module
from jaxgkm._numerics.parabolas import Parabolas

_CLIMBS, _HALVINGS = 20, 56


def along(quadrics: Float[Array, "k d+1 d+1"], u: Float[Array, "d m"]) -> Parabolas:
    """y′Qy at y = (1, r u), as a function of r."""
    a = (quadrics[:, 1:, 1:, None] * (u[:, None] * u[None])[None]).sum(axis=(1, 2))
    b = 2 * (quadrics[:, 0, 1:, None] * u[None]).sum(axis=1)
    return Parabolas(a, b, jnp.broadcast_to(quadrics[:, 0, :1], a.shape))


def _pooled(costs: Float[Array, "k n m"]) -> Float[Array, "n m"]:
    least = lax.stop_gradient(costs.min(axis=0))
    return least - 2 * jnp.log(jnp.exp((least[None] - costs) / 2).sum(axis=0))


class Region(Module):
    """Where the cost `own` is the least, and if it `trims` below 0 too; within any `fence`.

    For a `mixture` the costs are pooled instead, as −2 log Σ exp(−cost/2). Each cost is y′Cy, with
    y = (1, x). It may be singular, as a linear one is.
    """

    costs: Float[Array, "k d+1 d+1"]
    own: Int[Array, ""]
    trims: bool = eqx.field(static=True)
    mixture: bool = eqx.field(static=True)
    fence: Float[Array, "d+1 d+1"] | None = None

    def with_costs(self, costs: Array, fence: Array | None = None) -> "Region":
        return Region(costs, self.own, self.trims, self.mixture, fence)

    @property
    def edges(self) -> Float[Array, "edges d+1 d+1"]:
        """The boundaries that are quadrics. Each is negative inside."""
        own, fence = self.costs[self.own], [] if self.fence is None else [self.fence[None]]
        level = own if self.trims else jnp.zeros_like(own).at[0, 0].set(-1)
        is_own = (jnp.arange(len(self.costs)) == self.own)[:, None, None]
        edges = jnp.where(is_own, level[None], own[None] - self.costs)
        return jnp.concatenate([edges[:0] if self.mixture else edges, *fence])

    @property
    def _has_contour(self) -> bool:
        return self.mixture and self.trims

    @property
    def boundaries(self) -> np.ndarray:
        """Which boundary each slot of `crossings` belongs to."""
        edges = (not self.mixture) * len(self.costs) + (self.fence is not None)
        return np.repeat(
            np.arange(edges + 1), [2] * edges + [2 * len(self.costs) * self._has_contour]
        )

    def gaps(self, u: Float[Array, "d m"], r: Float[Array, "n m"]) -> Float[Array, "b n m"]:
        """Each boundary's function at the points r u."""
        gaps = along(self.edges, u).at(r)
        if not self._has_contour:
            return gaps
        return jnp.concatenate([gaps, _pooled(along(self.costs, u).at(r))[None]])

    def roots(self, u: Float[Array, "d m"]) -> Float[Array, "slots m"]:
        """Where each boundary meets the lines along u, or NaN. It has no derivative."""
        a, b, c = along(self.edges, u)
        q = -(b + jnp.where(b < 0, -1, 1) * jnp.sqrt(b**2 - 4 * a * c)) / 2
        # A root keeps its slot as u turns: first where the function falls, then where it rises.
        roots = jnp.where(
            (b < 0)[:, None], jnp.stack([c / q, q / a], 1), jnp.stack([q / a, c / q], 1)
        )
        roots = roots.reshape(-1, u.shape[1])
        if self._has_contour:
            roots = jnp.concatenate([roots, _contour(along(self.costs, u))])
        return jnp.where(jnp.isfinite(roots), roots, np.nan)

    def crossings(self, u: Float[Array, "d m"]) -> tuple[Array, Bool[Array, "slots m"]]:
        """The roots, and whether each is on the region's own boundary."""
        roots = self.roots(u)
        gaps = self.gaps(u, roots)
        own = np.arange(len(gaps))[:, None] == self.boundaries[None]
        return roots, (own[..., None] | (gaps <= 0)).all(axis=0) & ~jnp.isnan(roots)


def _halved(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Where `holds` turns from its value at `low`."""
    before = holds(low)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        same = holds(middle) == before
        return jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)

    return lax.fori_loop(0, _HALVINGS, halve, (low, high))[0]


def _contour(costs: Parabolas) -> Float[Array, "2*k m"]:
    """The roots of the pooled cost, with a slot between each two of its extremes.

    So the slot in use changes across a fold of the contour, however narrow that is.
    """
    (a, b, c), k = costs, len(costs.a)

    def pooled(r: Array) -> Array:
        return _pooled(costs.at(r))

    def climb(_: int, r: Array) -> Array:
        shares = jax.nn.softmax(-costs.at(r) / 2, axis=0)
        return -(shares * b[:, None]).sum(axis=0) / (2 * shares * a[:, None]).sum(axis=0)

    vertices = -b / (2 * a)
    modes = jnp.sort(lax.fori_loop(0, _CLIMBS, climb, vertices), axis=0)
    inset = (modes[1:] - modes[:-1]) / 64
    dips = _halved(lambda r: derivative(pooled)(r) > 0, modes[:-1] + inset, modes[1:] - inset)
    widths = jnp.sqrt(jnp.maximum(a * vertices**2 - c + 2 * np.log(k).item() + 1, 0) / a)
    outer = jnp.stack([(vertices - widths).min(axis=0), (vertices + widths).max(axis=0)])
    # A mode that was found twice gives up its slots.
    twice = inset * jnp.sqrt(a.max(axis=0, keepdims=True)) < 1e-3
    later = jnp.where(twice[None], outer[None, 1:], jnp.stack([dips, modes[1:]])).reshape(
        -1, a.shape[1]
    )
    knots = jnp.sort(jnp.concatenate([modes[:1], later, outer]), axis=0)
    kept = pooled(knots) <= 0
    roots, real = _halved(lambda r: pooled(r) <= 0, knots[:-1], knots[1:]), kept[:-1] != kept[1:]
    return jnp.where(real, roots, np.nan)
