"""Generalized k-means on JAX: exact fits, error rates, influence functions and simulation."""

from jaxgkm import penalties, rules
from jaxgkm._numerics.status import Status
from jaxgkm.distributions import *
from jaxgkm.error_rates import bayes_error, error_rate
from jaxgkm.methods import *
from jaxgkm.robustness.influence import influence
from jaxgkm.rules import bayes_rule
from jaxgkm.simulation import *
