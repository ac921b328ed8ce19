"""Swarm optimizers behind one ask/tell interface. They minimize, and require only NumPy."""

from kerbsight.swarm.ga import GA
from kerbsight.swarm.gwo import GWO
from kerbsight.swarm.methods import METHODS, Result, minimize
from kerbsight.swarm.mwoa import MWOA
from kerbsight.swarm.optimizer import Optimizer, RandomSearch
from kerbsight.swarm.pso import PSO
from kerbsight.swarm.woa import WOA, WhaleFOA

__all__ = [
    "GA",
    "GWO",
    "METHODS",
    "MWOA",
    "PSO",
    "WOA",
    "Optimizer",
    "RandomSearch",
    "Result",
    "WhaleFOA",
    "minimize",
]
