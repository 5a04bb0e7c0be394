"""The moments of a measure's components in each cell of a rule whose costs are quadratic."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgkm._numerics.derivatives import implicit_roots, without_derivatives
from jaxgkm._numerics.quadrature import Mesh
from jaxgkm._numerics.status import Status, first_status
from jaxgkm.distributions.arcs import Weight
from jaxgkm.distributions.elliptical import Elliptical, dot
from jaxgkm.distributions.integrals import integral_status, integrate
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.moments import quadratic_terms
from jaxgkm.distributions.quadrics import Region, along
from jaxgkm.distributions.slices import Plan, make_plan, moments
from jaxgkm.distributions.space import each_cell


class Partition(NamedTuple):
    """Cells as `Region` has them. In cell j, x counts as y = (1, (x − anchors[j]) / unit)."""

    costs: Callable[[Float[Array, " p"]], Float[Array, "k p+1 p+1"]]  # with that as the origin
    anchors: Float[Array, "k p"]
    unit: Float[Array, " p"]
    trims: bool = False
    mixture: bool = False
    weight: Weight | None = None

    def _whitened(self, law: Elliptical, j: Array) -> tuple[Region, Float[Array, "p+1 p+1"]]:
        p = law.radial.p
        root = jnp.eye(p + 1).at[1:, 1:].set(law.colored(jnp.eye(p)).T)
        region = Region(dot(dot(root.T, self.costs(law.loc)), root), j, self.trims, self.mixture)
        lift = root.at[1:, 0].set(law.loc - self.anchors[j]) / jnp.append(1.0, self.unit)[:, None]
        return region, lift

    def _each(self, measure: Measure, function: Callable[..., Any], *tables: Any) -> Any:
        return each_cell(measure, len(self.anchors), function, *tables)

    def plan(
        self, measure: Measure, degree: int, scramble: ArrayLike | None, accuracy: ArrayLike
    ) -> Plan | None:
        """For each component and cell. The line needs none."""
        if measure.dimension == 1:
            return None

        def one(law: Elliptical, j: Array) -> Plan:
            problem = self._whitened(law, j)[0], law.radial, self.weight, degree, scramble
            return without_derivatives(lambda: make_plan(*problem, jnp.asarray(accuracy)))

        return self._each(measure, one)

    def moments(
        self, measure: Measure, degree: int, plan: Plan | None
    ) -> Float[Array, "components k factors *terms"]:
        """As `slices.moments` has them."""

        def in_space(law: Elliptical, j: Array, plan: Plan) -> Array:
            region, lift = self._whitened(law, j)
            return moments(region, law.radial, self.weight, degree, plan, lift)

        if plan is not None:
            return self._each(measure, in_space, plan)
        return self._each(
            measure, lambda law, j: integrate(Measure.of(law), *self._line(j, degree))
        )

    def status(
        self, measure: Measure, degree: int, plan: Plan | None, accuracy: ArrayLike
    ) -> Int[Array, ""]:
        if plan is None:
            cells = jnp.arange(len(self.anchors), dtype=np.int32)
            smooth = Measure(measure.stacks)
            return jax.vmap(lambda j: integral_status(smooth, *self._line(j, degree)))(cells).max()
        error = dot(measure.weights, plan.error).max()
        return first_status(
            (jnp.isnan(error), Status.NOT_FINITE), (error > accuracy**0.5, Status.INACCURATE)
        )

    def _line(self, j: Array, degree: int) -> tuple:
        """What `integrate` needs."""
        origin, unit = lax.stop_gradient((self.anchors[j], self.unit))
        region, u = Region(self.costs(origin), j, self.trims, self.mixture), unit[None]
        roots, active = (a[:, 0] for a in lax.stop_gradient(region).crossings(u))

        def gaps(r: Array) -> Array:
            own = region.gaps(u, r[:, None])[region.boundaries, np.arange(len(r)), 0]
            return jnp.where(active, own, r)

        roots = implicit_roots(gaps, jnp.where(active, roots, 0.0)) if len(roots) else roots
        breaks = jnp.where(active, origin + unit * roots, np.inf)

        def integrand(x: Array) -> Array:
            r = ((x - origin) / unit)[:, None]
            factors = (region.gaps(u, r) <= 0).all(axis=0).astype(x.dtype)
            if self.weight is not None:
                factors = factors * self.weight(along(region.costs, u).at(r), j)[..., 0].T
            terms = quadratic_terms(((x - self.anchors[j]) / self.unit)[:, None])
            terms = terms if degree == 2 else terms[:, None] * terms[..., None]
            factors = factors.reshape(*factors.shape, *[1] * (terms.ndim - 1))
            return jnp.where(factors == 0, 0.0, factors * terms[:, None])

        return integrand, breaks, breaks[:0], Mesh(pieces=8 if self.mixture else 1)
