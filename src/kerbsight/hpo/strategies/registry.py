"""Creation of the search strategy that `search.method` names."""

from kerbsight.config.schema import SearchSettings
from kerbsight.hpo.history import SearchPlan, SearchStrategy
from kerbsight.hpo.search_space import SearchSpace
from kerbsight.hpo.strategies.successive_halving import BayesianSuccessiveHalving
from kerbsight.hpo.strategies.swarm import SwarmStrategy
from kerbsight.swarm import METHODS


def create_strategy(settings: SearchSettings, space: SearchSpace, plan: SearchPlan) -> SearchStrategy:
    if settings.method == "hybrid":
        return BayesianSuccessiveHalving(space, plan)
    if settings.method in METHODS:
        return SwarmStrategy(space, plan, settings)
    from kerbsight.hpo.strategies.optuna_samplers import OptunaSamplerStrategy

    return OptunaSamplerStrategy(space, plan, settings.method)
