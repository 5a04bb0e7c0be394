"""Stacks of small symmetric matrices, by loops that call no library and so fit in one kernel."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgkm._numerics.devices import on_cpu
from jaxgkm._numerics.fusion import materialized
from jaxgkm._numerics.nearest import total
from jaxgkm._numerics.sorting import entry

# Up to this dimension, written-out sums beat a library's products and eigenvalues.
SMALL = 14
_MOST_SWEEPS = 20


def diagonal(matrices: Float[Array, "*k p p"]) -> Float[Array, "*k p"]:
    p = matrices.shape[-1]
    return lax.slice_in_dim(matrices.reshape(*matrices.shape[:-2], -1), 0, None, p + 1, axis=-1)


def inner(a: Float[Array, "*k m q"], b: Float[Array, "*k n q"]) -> Float[Array, "*k m n"]:
    """a b′."""
    if min(a.shape[-2:]) > SMALL:
        return jnp.matmul(a, b.mT, precision="highest")
    return (a[..., None, :] * b[..., None, :, :]).sum(axis=-1)


def whitened_squares(
    x: Float[Array, "p m"],
    center: Float[Array, " p"],
    whitening: Float[Array, "p p"],
    lower: bool = False,
) -> Float[Array, " m"]:
    """|W(x − centre)|² for each column. With `lower`, W is triangular."""
    p = len(center)
    if p > SMALL:
        return (jnp.matmul(whitening, x - center[:, None], precision="highest") ** 2).sum(axis=0)
    gaps, w = [x[a] - center[a] for a in range(p)], lax.unstack(whitening.ravel())
    return total(
        total(w[a * p + b] * gaps[b] for b in range(a + 1 if lower else p)) ** 2 for a in range(p)
    )


def flatness(dtype: np.dtype) -> float:
    """A variance below this share of another that it was computed from is rounding error."""
    return float(np.finfo(dtype).eps) ** 0.75


def least_variance(dtype: np.dtype) -> float:
    """In units of a typical length, it stands for 0 and keeps every distance finite."""
    return float(np.finfo(dtype).tiny) ** 0.25


class Factors(NamedTuple):
    """Σ = root root′, and whitening = root⁻¹."""

    root: Float[Array, "k p p"]
    whitening: Float[Array, "k p p"]
    variances: Float[Array, "k p"]  # whose product is det Σ


def cholesky(matrices: Float[Array, "k p p"]) -> Factors:
    """Triangular factors. Each variance is given those before, and is raised to rounding error."""
    (k, p, _), dtype = matrices.shape, matrices.dtype
    floors = jnp.maximum(flatness(dtype) * diagonal(matrices), least_variance(dtype))
    order = jnp.arange(p, dtype=np.int32)

    def eliminate(a: Array, both: Array) -> Array:
        row = materialized(entry(both, a, 1))
        pivot = jnp.maximum(entry(row, a, 1), entry(floors, a, 1))
        multiples = materialized(jnp.where(order[None] > a, row[:, :p] / pivot[:, None], 0))
        return both - multiples[..., None] * row[:, None]

    identity = jnp.broadcast_to(jnp.eye(p, dtype=dtype), (k, p, p))
    both = jnp.concatenate([matrices, identity], axis=2)
    upper, inverse = jnp.split(lax.fori_loop(0, p - 1, eliminate, both), 2, axis=2)
    variances = materialized(jnp.maximum(diagonal(upper), floors))
    scales = jnp.sqrt(variances)[..., None]
    root = jnp.triu(upper / scales, 1) + identity * scales
    return Factors(root.mT, inverse / scales, variances)


def whitening_of(
    covariances: Float[Array, "k p p"],
) -> tuple[Float[Array, "k p p"], Float[Array, " k"]]:
    """Triangular W with W Σ W′ = I, and log det Σ; in any units, since it takes correlations."""
    scales = jnp.sqrt(diagonal(covariances))
    factors = cholesky(covariances / scales[:, None] / scales[..., None])
    logs = jnp.log(factors.variances) + 2 * jnp.log(scales)
    return materialized((factors.whitening / scales[:, None], logs.sum(axis=1)))


def is_flat(scatters: Float[Array, "k p p"], blur: ArrayLike = 0.0) -> Bool[Array, " k"]:
    """Whether rows lie on a hyperplane, but for the variance `blur` that each column has."""
    dtype, p = scatters.dtype, scatters.shape[1]
    floors = flatness(dtype) * diagonal(scatters) + least_variance(dtype)
    noise = jnp.broadcast_to(blur, floors.shape)[:, None] * jnp.eye(p, dtype=dtype)[None]
    return ~(cholesky(scatters - noise).variances > 2 * floors).all(axis=1)


def rounding_variance(means: Float[Array, "k p"], dtype: np.dtype) -> Float[Array, "k p"]:
    """The most that comes of holding values near those means in that type."""
    return (float(np.finfo(dtype).eps) / 2 * means) ** 2


def _tournament(p: int) -> np.ndarray:
    """Each index's partner in each round, so that all pairs meet once. One may sit out."""
    rounds = p - 1 + p % 2
    r, i = np.ogrid[:rounds, :p]
    partners = np.where(i == rounds, r, (2 * r - i) % rounds)
    return np.where((i == r) & (p > rounds), rounds, partners).astype(np.int32)


def eigh(
    matrices: Float[Array, "k p p"], guess: Float[Array, "k p p"], tol: ArrayLike = 0.0
) -> tuple[Float[Array, "k p"], Float[Array, "k p p"]]:
    """The eigenvalues, in no order, and their vectors as rows. It has no derivative.

    `guess` is any orthogonal matrix, and `tol` the correlation that may be left.
    """
    p = matrices.shape[1]
    if p > SMALL:
        # One at a time: LAPACK's batches wait for XLA's threads, and can deadlock with ours.
        values, vectors = (
            lax.map(jnp.linalg.eigh, matrices) if on_cpu() else jnp.linalg.eigh(matrices)
        )
        return values, vectors.mT
    order, tournament = jnp.arange(p, dtype=np.int32), jnp.asarray(_tournament(p))
    eps = np.finfo(matrices.dtype).eps

    def take(a: Array, *index: Array) -> Array:
        return a.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def rotate(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Jacobi's rotations, for disjoint pairs at once."""
        (a, vectors), other = state, entry(tournament, turn)
        off = take(a, jnp.minimum(order, other), jnp.maximum(order, other))
        off = jnp.where((order != other)[:, None], 2 * off, 0)
        gap = take(a, other, other) - take(a, order, order)
        off, gap = materialized((jnp.where((order < other)[:, None] | (gap != 0), off, -off), gap))
        length = gap + jnp.where(gap < 0, -1, 1) * jnp.sqrt(gap**2 + off**2)
        tangent = materialized(jnp.where(length != 0, off / length, 0))
        cosine = materialized(1 / jnp.sqrt(1 + tangent**2))

        def rows(a: Array) -> Array:
            return materialized(cosine[:, None] * (a - tangent[:, None] * take(a, other)))

        return rows(rows(a).swapaxes(0, 1)), rows(vectors)

    def unfinished(state: tuple) -> Array:
        sweeps, (a, _) = state
        sizes = jnp.abs(take(a, order, order))
        sizes += eps * sizes.max(axis=0, keepdims=True)
        large = a**2 > jnp.maximum(tol, 16 * eps) ** 2 * sizes[None] * sizes[:, None]
        return (large & (order[None] < order[:, None])[..., None]).any() & (sweeps < _MOST_SWEEPS)

    def sweep(state: tuple) -> tuple:
        return state[0] + 1, lax.fori_loop(0, len(tournament), rotate, state[1])

    if p > 2:
        matrices = inner(materialized(inner(guess, matrices)), guess)
    else:
        guess = jnp.broadcast_to(jnp.eye(p, dtype=matrices.dtype), guess.shape)
    start = np.int32(0), (matrices.transpose(1, 2, 0), guess.transpose(1, 2, 0))
    a, vectors = (lax.while_loop(unfinished, sweep, start) if p > 2 else sweep(start))[1]
    return take(a, order, order).T, vectors.transpose(2, 0, 1)
