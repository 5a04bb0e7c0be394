"""The parametric families, on the line and in p dimensions."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgkm._numerics import checks
from jaxgkm._numerics.checks import Parameter
from jaxgkm._numerics.precision import compiled, concrete, detached, is_traced, precise
from jaxgkm._numerics.staging import ScalarFunction, Staged, number_like
from jaxgkm.distributions.base import Distribution
from jaxgkm.distributions.elliptical import Elliptical
from jaxgkm.distributions.generator import generated
from jaxgkm.distributions.line import (
    Family,
    GeneratedLine,
    LogNormalLine,
    NormalLine,
    StudentLine,
)
from jaxgkm.distributions.measure import Measure
from jaxgkm.distributions.radial import NormalRadial, Radial, StudentRadial

# Below this, T² overflows where mass is left.
_LEAST_DF = 0.1


class _Parametric(Distribution):
    @property
    def n_groups(self) -> int:
        return 1

    @property
    def is_discrete(self) -> bool:
        return False

    @abstractmethod
    def _component(self) -> Family | Elliptical: ...

    def _measure(self, group: int | None = None) -> Measure:
        return Measure.of(self._component()) if group in (None, 0) else Measure()


class _LocationScale(_Parametric):
    """It has a `scale`, or else a matrix."""

    loc: Parameter
    scale: Parameter

    @property
    def _matrix(self) -> Parameter | None:
        return None

    @property
    def dimension(self) -> int:
        return np.size(self.loc)

    @property
    def _is_spherical(self) -> bool:
        return self._matrix is None

    def _elliptical(self, radial: Radial) -> Elliptical:
        if self._matrix is not None:
            return Elliptical(radial, self.loc, jnp.linalg.cholesky(self._matrix))
        # In few dimensions nothing is gained from a sphere, and one layout compiles once.
        return Elliptical(
            radial, self.loc, self.scale * (jnp.eye(radial.p) if radial.p <= 3 else 1)
        )


def _read(loc: Any, scale: Any, name: str = "", matrix: Any = None) -> tuple[Any, Any, Any]:
    """The location, and either a scale or a matrix."""
    array = checks.finite("loc", checks.as_real("loc", loc))
    if array.ndim > 1 or array.size == 0:
        raise ValueError(f"loc must be a number or a vector, but has shape {array.shape}")
    loc = array if array.size > 1 else checks.as_number("loc", loc[0] if array.ndim else loc)
    if matrix is None:
        if name and np.ndim(scale) > 0:
            raise ValueError(f"scale must be one number; for unequal spreads give a matrix {name}=")
        return loc, checks.as_positive("scale", 1.0 if scale is None else scale), None
    if scale is not None:
        raise ValueError(f"give scale or {name}, not both")
    matrix = as_positive_definite(name, matrix)
    p = len(matrix)
    if array.ndim:
        checks.require_same_dimension(loc=len(array), **{name: p})
    elif p > 1:
        loc = array.repeat(p)
    # A multiple of I is spherical, which keeps integrals exact in any dimension.
    spherical = p > 3 and not is_traced(matrix) and (matrix == matrix[0, 0] * np.eye(p)).all()
    return (loc, matrix[0, 0] ** 0.5, None) if p == 1 or spherical else (loc, None, matrix)


def as_positive_definite(name: str, value: Any) -> Any:
    matrix = checks.finite(name, checks.as_real(name, value))
    matrix = matrix.reshape(1, 1) if matrix.size == 1 else matrix
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}")
    known = concrete(matrix)
    if known is None:
        return matrix
    # Judged as correlations, so that units do not matter.
    units = np.sqrt(np.abs(np.diag(known))) + np.finfo(known.dtype).tiny ** 0.5
    correlations, rounding = known / np.outer(units, units), np.finfo(known.dtype).eps
    if np.abs(correlations - correlations.T).max() > rounding**0.5:
        raise ValueError(f"{name} must be symmetric and positive definite, but is not symmetric")
    if np.linalg.eigvalsh(correlations)[0] <= 8 * len(known) * rounding:
        raise ValueError(
            f"{name} must be positive definite, but its least eigenvalue is"
            f" {np.linalg.eigvalsh(known)[0]:.3g}"
        )
    return matrix


class Normal(_LocationScale):
    """N(loc, scale² I), or N(loc, cov). `loc` is a number or a vector, and `scale` 1 by default."""

    cov: Parameter | None

    def __init__(self, loc: Any = 0.0, scale: Any = None, *, cov: Any = None) -> None:
        self.loc, self.scale, self.cov = _read(loc, scale, "cov", cov)

    @property
    def _matrix(self) -> Parameter | None:
        return self.cov

    def _component(self) -> Family | Elliptical:
        p = self.dimension
        return NormalLine(self.loc, self.scale) if p == 1 else self._elliptical(NormalRadial(p))


class StudentT(_LocationScale):
    """Student's t with `df` degrees of freedom: loc + scale · T, or with a `shape` matrix."""

    df: Parameter
    shape: Parameter | None

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = None, *, shape: Any = None) -> None:
        df = checks.as_positive("df", df)
        self.df = checks.require("df", df, lambda df: df >= _LEAST_DF, f"at least {_LEAST_DF}")
        self.loc, self.scale, self.shape = _read(loc, scale, "shape", shape)

    @property
    def _matrix(self) -> Parameter | None:
        return self.shape

    def _component(self) -> Family | Elliptical:
        if self.dimension == 1:
            return StudentLine(self.df, self.loc, self.scale)
        return self._elliptical(StudentRadial(self.dimension, self.df))


class Spherical(_LocationScale):
    """The density K/scaleᵖ · g(|x − loc|²/scale²), where the constant K is found for you.

    Args:
        generator: g, a non-negative JAX function of one number: the squared distance.
        loc: A number or a vector.
        scale: A number.

    >>> Spherical(lambda q: jnp.exp(-q / 2), [0, 0]).pdf([0, 0]).round(6)
    np.float64(0.159155)
    """

    generator: Any  # a `ScalarFunction`, or in compiled code its `Staged` form

    def __init__(self, generator: Callable[[Array], Array], loc: Any = 0.0, scale: Any = 1.0):
        if not callable(generator):
            raise ValueError(f"generator must be a function, but is {generator!r}")
        self.loc, self.scale, _ = _read(loc, scale)
        self.generator = ScalarFunction(generator)
        valid = concrete(_can_be_normalised(self.generator, np.size(self.loc)))
        if valid is not None and not valid:
            raise ValueError(
                f"generator cannot be normalised in p = {np.size(self.loc)} dimensions: g must be"
                " non-negative, and r^(p−1) g(r²) must have a finite, positive integral whose"
                " tail is not too heavy to take"
            )

    def _component(self) -> Family | Elliptical:
        radial, _ = generated(self.generator, self.dimension)
        if self.dimension == 1:
            return GeneratedLine(radial, self.loc, self.scale)
        return self._elliptical(radial)


@precise
def _can_be_normalised(generator: ScalarFunction, p: int) -> Array:
    if getattr(jax.eval_shape(generator.function, number_like()), "shape", None) != ():
        raise ValueError("generator must return one number for one squared distance")
    return _is_valid(detached(generator.staged()), p=p)


@compiled
def _is_valid(generator: Staged, *, p: int) -> Array:
    return generated(generator, p)[1]


class LogNormal(_Parametric):
    """shift + exp(meanlog + sdlog · Z) on the line, with Z standard normal."""

    meanlog: Parameter
    sdlog: Parameter
    shift: Parameter

    def __init__(self, meanlog: Any = 0.0, sdlog: Any = 1.0, shift: Any = 0.0) -> None:
        self.meanlog = checks.as_number("meanlog", meanlog)
        self.sdlog = checks.as_positive("sdlog", sdlog)
        self.shift = checks.as_number("shift", shift)

    @property
    def dimension(self) -> int:
        return 1

    def _component(self) -> Family:
        return LogNormalLine(self.meanlog, self.sdlog, self.shift)
