"""Distributions on the line: families, mixtures, samples and contamination."""

from jaxgkm.distributions.base import Distribution, Sample
from jaxgkm.distributions.contamination import Contaminated, contaminate
from jaxgkm.distributions.families import LogNormal, Normal, StudentT
from jaxgkm.distributions.mixture import Mixture

__all__ = [
    "Contaminated",
    "Distribution",
    "LogNormal",
    "Mixture",
    "Normal",
    "Sample",
    "StudentT",
    "contaminate",
]
