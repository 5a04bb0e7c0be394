"""Distributions: families, mixtures, samples and contamination."""

from jaxgkm.distributions.base import Distribution
from jaxgkm.distributions.cells import Cells
from jaxgkm.distributions.contamination import Contaminated, contaminate
from jaxgkm.distributions.families import LogNormal, Normal, Spherical, StudentT
from jaxgkm.distributions.mixture import Mixture
from jaxgkm.distributions.sample import Sample

__all__ = [
    "Cells",
    "Contaminated",
    "Distribution",
    "LogNormal",
    "Mixture",
    "Normal",
    "Sample",
    "Spherical",
    "StudentT",
    "contaminate",
]
