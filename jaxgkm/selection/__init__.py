"""Choosing k, α and the restriction factor, and finding the rows that a fit is unsure of."""

from jaxgkm.selection.agreement import adjusted_rand_index
from jaxgkm.selection.criteria import Candidate, Criteria, information_criteria
from jaxgkm.selection.curves import Curves, likelihood_curves
from jaxgkm.selection.doubts import Doubts, discriminant_factors
from jaxgkm.selection.path import Path, alpha_path

__all__ = [
    "Candidate",
    "Criteria",
    "Curves",
    "Doubts",
    "Path",
    "adjusted_rand_index",
    "alpha_path",
    "discriminant_factors",
    "information_criteria",
    "likelihood_curves",
]
