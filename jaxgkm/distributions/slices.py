"""The moments of one component over a region with curved boundaries, from half-planes on an axis.

In three dimensions the azimuth has panels that end where a slice gains or loses a corner. Beyond,
a symmetric rule is turned at random. It is exact, with its derivatives, if the problem is symmetric
about the axis once the component is whitened.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.changes import PARTS, find_changes
from jaxgkm._numerics.derivatives import by_jacobian, up_to_order
from jaxgkm._numerics.precision import machine_epsilon
from jaxgkm._numerics.quadrature import BLOCK, BLOCKS, block_count, crowded_at_ends, gauss_table
from jaxgkm._numerics.spheres import symmetric_rule
from jaxgkm.distributions.arcs import Outline, Slice, Weight, powers
from jaxgkm.distributions.elliptical import dot
from jaxgkm.distributions.quadrics import Region
from jaxgkm.distributions.radial import Radial

# The most dimensions for two derivatives, and for one.
TWICE_UP_TO, ONCE_UP_TO = 10, 30
_AZIMUTHS, _MOST_TURNS, _TABLE = 640, 20, 128
# An accuracy above this gets the smallest table that has a first derivative.
ROUGH = 1e-5
_OFFSETS = 0.0, 0.5, -0.5, 1.0, -1.0


class Plan(NamedTuple):
    """The slices, which do not move."""

    frames: Float[Array, "slices 2 p"]
    weights: Float[Array, " slices"]
    offset: Float[Array, ""]
    outlines: Outline
    error: Float[Array, ""]


def _unit(v: Array) -> Array:
    return v / jnp.linalg.norm(v)


def _axis(region: Region, unit: Array) -> Float[Array, " p"]:
    """Through the region, and through its nearest rival, so that all slices see much the same."""
    costs, own = region.costs, region.own
    k, p = len(costs), costs.shape[1] - 1
    ridge = machine_epsilon() ** 0.7 * jnp.abs(costs[:, 1:]).max()
    vertices = jnp.linalg.solve(costs[:, 1:, 1:] + ridge * jnp.eye(p)[None], -costs[:, 1:, :1])[
        ..., 0
    ]
    rival = jnp.argmin(jnp.where(jnp.arange(k) == own, np.inf, costs[:, 0, 0]))
    near = (costs[own, 0, 0] <= costs[rival, 0, 0]) | (jnp.linalg.norm(vertices[own]) < unit / 2)
    aim = vertices[own] - jnp.where(near & (k > 1), vertices[rival], 0.0)
    generic, length = _unit(jnp.cos(0.9 + 2.4 * jnp.arange(p))), jnp.linalg.norm(aim)
    axis = _unit(jnp.where(length > machine_epsilon() ** 0.4 * unit, aim, generic))
    if k < 3:
        return axis
    # On a symmetric model that line meets an edge, which slices must not hold.
    astray = jnp.abs(vertices - jnp.outer(dot(vertices, axis), axis)).max()
    tilt = 0.3 / (1 + length * jnp.sqrt(jnp.abs(jnp.trace(costs[own, 1:, 1:]))))
    return _unit(axis + jnp.where(astray > 1e-3 * jnp.abs(vertices).max(), tilt, 0.0) * generic)


def _offset(region: Region, axis: Array, unit: Array) -> Float[Array, ""]:
    """The pole is at the mean, unless a boundary is close."""
    roots, active = region.crossings(axis[:, None])
    offsets = jnp.array(_OFFSETS)
    room = jnp.where(active, jnp.abs(roots / unit - offsets[None]), np.inf).min(0, initial=0.25)
    return unit * offsets[jnp.argmax(room - jnp.abs(offsets) / 100)]


def _in_slice(region: Region, frame: Float[Array, "2 p"], offset: Array) -> Region:
    basis = jnp.pad(frame, [(1, 0), (1, 0)]).at[0].set(jnp.append(1.0, offset * frame[0]))
    return region.with_costs(dot(dot(basis, region.costs), basis.T))


def _across(axis: Float[Array, " p"], seed: ArrayLike) -> Float[Array, "p-1 p"]:
    noise = jax.random.normal(jax.random.key(seed), (len(axis), len(axis) - 1))
    q, r = jnp.linalg.qr(jnp.column_stack([axis, noise]))
    return (q * jnp.sign(jnp.diag(r))[None]).T[1:]


def _table(axis: Array, scramble: Any, accuracy: Array) -> tuple[Array, Array]:
    d = len(axis) - 1
    points, weights = symmetric_rule(d, 7 if d < TWICE_UP_TO else 5)
    copies, rough = max(1, _TABLE // len(points)), symmetric_rule(d, 5)[1]
    turns = jax.vmap(partial(_across, axis))(
        copies * (0 if scramble is None else scramble) + jnp.arange(copies)
    )
    rough = np.pad(rough, (0, copies * len(points) - len(rough)))
    chosen = jnp.where(accuracy > ROUGH, rough, np.tile(weights, copies) / copies)
    return dot(jnp.asarray(points), turns).reshape(-1, d + 1), chosen


def _azimuths(turns: Array, panels: Array, level: Array) -> tuple[Array, Array]:
    """Angles and weights; those that are not used weigh nothing."""
    index, size = jnp.arange(_AZIMUTHS), BLOCK * block_count(level)
    panel, node = jnp.divmod(index, size)
    x, w = crowded_at_ends(*gauss_table(level, node))
    low = turns[panel]
    width = jnp.where(panel + 1 < panels, turns[panel + 1], turns[0] + 2 * np.pi) - low
    broken = low + width * x, jnp.where(panel < panels, width * w / (2 * np.pi), 0.0)
    even = 4 * np.pi * index / size, jnp.where(index < size // 2, 2 / size, 0.0)
    return jax.tree.map(partial(jnp.where, panels > 0), broken, even)


def make_plan(
    region: Region,
    radial: Radial,
    weight: Weight | None,
    degree: int,
    scramble: ArrayLike | None,
    accuracy: Array,
) -> Plan:
    """For a region in whitened coordinates. It has no derivative."""
    p, axis = radial.p, _axis(region, radial.unit)
    offset = _offset(region, axis, radial.unit)

    def sliced(across: Float[Array, " p"]) -> Slice:
        own = _in_slice(region, jnp.stack([axis, across]), offset)
        return Slice(own, radial, offset, weight, degree)

    tuned = jax.jit(lambda across: sliced(across).tuned(accuracy))

    def survey(across: Array, weights: Array) -> tuple[Plan, Array]:
        blank = jax.tree.map(
            lambda a: jnp.zeros((len(across), *a.shape), a.dtype), jax.eval_shape(tuned, across[0])
        )
        used = jnp.where(weights != 0, jnp.arange(len(weights)) + 1, 0).max()
        outlines, sums, errors = lax.fori_loop(
            0,
            used,
            lambda i, done: jax.tree.map(lambda a, b: a.at[i].set(b), done, tuned(across[i])),
            blank,
        )
        frames = jnp.stack([jnp.broadcast_to(axis, across.shape), across], axis=1)
        error = (jnp.abs(weights) * errors).sum()
        return Plan(frames, weights, offset, outlines, error), sums

    if p == 2:
        across = jnp.stack([-axis[1], axis[0]])
        return survey(jnp.stack([across, -across]), jnp.full(2, 0.5))[0]
    if p > 3:
        return survey(*_table(axis, scramble, accuracy))[0]
    return _around(sliced, survey, _across(axis, 0), accuracy)


def _around(
    sliced: Callable[[Array], Slice], survey: Callable, plane: Float[Array, "2 3"], accuracy: Array
) -> Plan:
    """In three dimensions, with more azimuths until they agree."""

    def across(azimuths: Float[Array, " m"]) -> Float[Array, "m 3"]:
        return dot(jnp.stack([jnp.cos(azimuths), jnp.sin(azimuths)], axis=1), plane)

    def corners(azimuths: Array) -> Int[Array, " m"]:
        return lax.map(lambda v: sliced(v).changes(machine_epsilon() ** 0.5)[1], across(azimuths))

    grid = jnp.linspace(0, 2 * np.pi, PARTS * _MOST_TURNS + 1)
    resolution = jnp.maximum(accuracy, 64 * machine_epsilon())
    turns, panels = find_changes(corners, grid, resolution, machine_epsilon() ** 0.4)
    panels = jnp.where(panels > _MOST_TURNS, 0, panels)

    @jax.jit
    def at(level: Array) -> tuple[Plan, Array]:
        azimuths, weights = _azimuths(turns, panels, level)
        plan, sums = survey(across(azimuths), weights)
        waves = jnp.stack([jnp.cos(m * azimuths + 1) for m in range(3)]) * weights[None]
        return plan, jnp.tensordot(waves, sums, 1).reshape(-1, sums.shape[-1])

    def refine(state: tuple) -> tuple:
        level, _, _, before = state
        plan, sums = at(level)
        gap = jnp.where(level > 0, sliced(plane[0]).difference(sums, before), np.inf)
        return level + 1, gap, plan, sums

    def unfinished(state: tuple) -> Array:
        level, gap = state[:2]
        size = BLOCK * block_count(level) * jnp.where(panels > 0, 2 * panels, 1) // 2
        return (gap > accuracy) & (size <= _AZIMUTHS) & (level < len(BLOCKS))

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(at, np.int32(0)))
    start: tuple = np.int32(0), jnp.full((), np.inf, float), *blank
    _, gap, plan, _ = lax.while_loop(unfinished, refine, start)
    return plan._replace(error=plan.error + gap)


def moments(
    region: Region,
    radial: Radial,
    weight: Weight | None,
    degree: int,
    plan: Plan,
    lift: Float[Array, "q p+1"],
) -> Float[Array, "factors *terms"]:
    """With y = lift · (1, z), the integral of each factor: alone for degree 0; times the upper
    triangle of y y′ for degree 2; and times the products of two of those for degree 4."""
    order = 2 if radial.p <= TWICE_UP_TO else 1
    message = (
        f"with p = {radial.p}, an integral over curved cells has no derivative past order {order}"
    )
    costs = up_to_order(order, region.costs, message)
    upper, places = np.triu_indices(3), np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])

    def one(frame: Array, outline: Outline) -> Array:
        # A slice depends on few numbers, however many the dimensions.
        conics = _in_slice(region.with_costs(costs), frame, plan.offset).costs[:, *upper]

        def sums() -> Array:
            own = region.with_costs(conics[:, places])
            return Slice(own, radial, plan.offset, weight, degree).sums(outline)

        return by_jacobian(sums, sequential=True)

    sums = jax.vmap(one)(plan.frames, plan.outlines) * plan.weights[:, None, None]
    if degree == 0:
        return sums.sum(axis=(0, 2))
    index = [
        powers(degree).index((i.count(1), i.count(2))) for i in product(range(3), repeat=degree)
    ]
    tables, (a, b) = sums[..., np.array(index)], np.triu_indices(len(lift))
    bases = jnp.pad(plan.frames, [(0, 0), (1, 0), (1, 0)]).at[:, 0, 0].set(1.0)
    einsum = partial(jnp.einsum, precision="highest")
    if degree == 2:
        inner = einsum("scij,sia,sjb->cab", tables.reshape(*sums.shape[:2], 3, 3), bases, bases)
        return dot(dot(lift, inner), lift.T)[:, a, b]
    bases = dot(bases, lift.T)
    pairs = (bases[:, :, None, a] * bases[:, None, :, b]).reshape(len(bases), 9, -1)
    return einsum("scij,sia,sjb->cab", tables.reshape(*sums.shape[:2], 9, 9), pairs, pairs)
