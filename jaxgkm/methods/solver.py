"""Generalized k-means on data: which solver runs, and how samples are shared among the cores."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxgkm._numerics.batching import chunk_size, each_sample
from jaxgkm._numerics.devices import on_cpu
from jaxgkm._numerics.fusion import in_one_kernel, materialized
from jaxgkm._numerics.precision import transforming
from jaxgkm.methods import intervals
from jaxgkm.methods.base import Fit, Solver
from jaxgkm.methods.batch import Batch
from jaxgkm.methods.coreset import searched_rows
from jaxgkm.methods.exact import fit_two_clusters
from jaxgkm.methods.multistart import Effort
from jaxgkm.methods.sample_fit import fit_rows
from jaxgkm.methods.seeding import Draws
from jaxgkm.methods.sensitivity import differentiable
from jaxgkm.penalties import Absolute, Penalty, Squared

_POWERS: dict[type, int] = {Squared: 2, Absolute: 1}
# From this many terms in a pass, sharing it among the cores pays for a loop in Python.
_LARGE = 2**24


def default_effort(n: int, p: int, k: int, n_starts: int | None) -> Effort:
    """Small samples have more minima that nearly tie, and can afford to look for them."""
    work = searched_rows(n, k) * k * (p + 2)
    starts = n_starts or int(np.clip(2**27 // work, 8, max(16 * k, min(2**16 // work, 512))))
    patience = n_starts or int(np.clip(2**20 // work, starts, max(starts, 64 * k)))
    kept = min(starts, 2 + starts // 8, 12)
    return Effort(starts, short=3, kept=kept, steps=100, patience=patience)


class KMeansSolver(Solver):
    """For samples of one shape. It trims the weight `n_trimmed` plus the share `alpha`."""

    k: int = eqx.field(static=True)
    penalty: Penalty
    alpha: Float[ArrayLike, ""]
    n_trimmed: Float[ArrayLike, ""]
    trims: bool = eqx.field(static=True)
    effort: Effort = eqx.field(static=True)
    max_iter: Int[ArrayLike, ""]
    tol: Float[ArrayLike, ""] | None

    def _room(self, n: int, p: int, weighted: bool) -> int:
        """The most rows that an exact solver can trim, or −1 if there is none."""
        if p > 1 or type(self.penalty) not in _POWERS or (self.trims and weighted):
            return -1
        return intervals.most_trimmed(n, self.k, self.trims)

    def chunk_size(self, n: int, p: int) -> int:
        exact = self._room(n, p, False) >= 0
        if not on_cpu() or (exact and self.k == 2 and not self.trims):
            return chunk_size(n * p * (1 if exact else self.k), 2**17)
        # Enough to hide the cost of a call, and few enough to keep every core busy to the end.
        return int(np.clip(2 ** (15 if exact else 13) // n, 1, 64))

    def fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Array | None = None) -> Fit:
        solver, init = lax.stop_gradient((self, init))
        fit = solver._fit_batch(batch, key, init)
        return differentiable(self, batch, fit)

    def fit_sample(
        self, x: Any, weights: Any, key: PRNGKeyArray, init: Any, groups: Any = None
    ) -> Fit:
        n, p = len(x), x.size // len(x)
        exact = init is None and self._room(n, p, weights is not None) >= 0
        large = n * self.k * (p + 2) >= _LARGE and on_cpu()
        if transforming() or exact or not large:
            return super().fit_sample(x, weights, key, init)
        (solver, weights), x = jax.device_put((self, weights)), x.reshape(n, p)
        return fit_rows((solver, key if init is None else None), (x, weights, init, None))

    def _fit_batch(self, batch: Batch, key: PRNGKeyArray, init: Array | None) -> Fit:
        x, weights = lax.stop_gradient((batch.x.reshape(*batch.x.shape[:2], -1), batch.weights))
        (_, n, p), proven = x.shape, None
        source: Any = key if init is None else None
        room = self._room(n, p, weights is not None) if init is None else -1
        if room >= 0 and self.k == 2 and not self.trims:
            return fit_two_clusters(self.penalty, batch)
        if room >= 0:
            init, proven = self._exact_centers(batch, room)
            # The search stands by for too many trimmed rows, or weights too unequal for sums.
            source = key if weights is not None or (self.trims and room < n - self.k) else None
        if source is not None and searched_rows(n, self.k) == n:
            source = materialized(Draws.of(key, self.effort, n, self.k))
        return each_sample(
            partial(in_one_kernel, fit_rows), (self, source), (x, weights, init, proven)
        )

    def _exact_centers(
        self, batch: Batch, room: int
    ) -> tuple[Float[Array, "R k 1"], Bool[Array, " R"]]:
        power = _POWERS[type(self.penalty)]
        solve = partial(intervals.best_centers, k=self.k, power=power, room=room)

        def solve_all(batch: Batch, trimmed: Array) -> tuple[Array, Array]:
            line = batch.line
            rows = jax.tree.map(jnp.transpose, (line.values, line.weights))
            return each_sample(
                lambda _, sample: in_one_kernel(solve, *sample), None, (*rows, trimmed)
            )

        trimmed = jnp.asarray(self.n_trimmed).astype(np.int32)
        possible = trimmed <= room
        trimmed = jnp.full(len(batch.x), jnp.where(possible, trimmed, 0))
        centers, proven = batch.in_float64(solve_all, trimmed)
        return centers[..., None], proven & possible
