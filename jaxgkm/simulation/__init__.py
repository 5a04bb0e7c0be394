"""Monte Carlo studies: methods × scenarios × replicates."""

from jaxgkm.simulation.run import simulate
from jaxgkm.simulation.scenario import Scenario
from jaxgkm.simulation.study import Estimate, Study

__all__ = ["Estimate", "Scenario", "Study", "simulate"]
