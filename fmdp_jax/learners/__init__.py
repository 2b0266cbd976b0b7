"""Built-in learners."""

from fmdp_jax.learners.evaluation import PolicyEvaluation
from fmdp_jax.learners.factored_td import FactoredTD
from fmdp_jax.learners.sarsa import ExpectedSarsa, FactoredSarsa, QLearning, Sarsa, TrueOnlineSarsa
from fmdp_jax.learners.v_table import VTable
from fmdp_jax.learners.z_learning import ZLearning

__all__ = [
    "ExpectedSarsa",
    "FactoredSarsa",
    "FactoredTD",
    "PolicyEvaluation",
    "QLearning",
    "Sarsa",
    "TrueOnlineSarsa",
    "VTable",
    "ZLearning",
]
