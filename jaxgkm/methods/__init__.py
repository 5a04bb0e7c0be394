"""Methods, and fitting them to distributions and data."""

from jaxgkm.methods.base import Fit, Method
from jaxgkm.methods.estimator import MEstimator
from jaxgkm.methods.fitting import fit, fit_batch, objective
from jaxgkm.methods.kmeans import GeneralizedKMeans

__all__ = ["Fit", "GeneralizedKMeans", "MEstimator", "Method", "fit", "fit_batch", "objective"]
