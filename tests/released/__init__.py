"""Files written by commit 364e287, and the problems that they were written for.

`expected.npz` holds what that commit itself read back from each file.
"""

import jax.numpy as jnp
import numpy as np
import optax

import fmdp_jax as fm

L = fm.learners


@fm.pytree
class VisitCounter:
    """A user's learner, whose state is a dict of arrays."""

    def init(self, spec):
        return {"visits": jnp.zeros((*spec.sizes, spec.actions)), "steps": jnp.int32(0)}

    def action_values(self, state, observation):
        return -state["visits"][tuple(observation)]

    def act(self, state, situation, key):
        return state, self.action_values(state, situation.observation).argmax()

    def update(self, state, step, key):
        visits = state["visits"].at[(*step.observation, step.action)].add(1)
        return {"visits": visits, "steps": state["steps"] + 1}


def build_agent_cases():
    """The environment, the learner and the step count of each stored agent."""
    ties, ring = fm.envs.NewTies.of_size(1620), fm.envs.sysadmin(3, horizon=9)
    padded, linear = fm.envs.sysadmin(3, capacity=5), fm.envs.LinearEnv.of(fm.default_map())
    return {
        "sarsa-dense-trace": (ring, L.Sarsa(epsilon=0.3), 200),
        "sarsa-ring-trace": (fm.envs.sysadmin(6), L.Sarsa(epsilon=0.3), 200),
        "sarsa-by-visited-state": (ties, L.Sarsa(initial_value=0.5), 150),
        "q-learning-adam": (ties, L.QLearning(trace_decay=0.5, optimizer=optax.adam), 60),
        "expected-sarsa": (ring, L.ExpectedSarsa(), 200),
        "true-online": (fm.envs.sysadmin(6), L.TrueOnlineSarsa(0.1, epsilon=0.3), 200),
        "factored-sarsa": (ties, L.FactoredSarsa(), 200),
        "factored-sarsa-ring-trace": (ties, L.FactoredSarsa(trace_decay=0.1), 200),
        "factored-sarsa-padded": (padded, L.FactoredSarsa(0.1, initial_value=1.0), 200),
        "v-table": (fm.envs.sysadmin(5), L.VTable(epsilon=0.5), 300),
        "v-table-by-visited-state": (ties, L.VTable(), 100),
        "factored-td": (ties, L.FactoredTD(), 300),
        "factored-td-adagrad": (ties, L.FactoredTD(optimizer=optax.adagrad), 100),
        "factored-td-network": (padded, L.FactoredTD(), 200),
        "evaluation": (ties, L.PolicyEvaluation(), 100),
        "z-learning": (linear, L.ZLearning("random"), 2000),
        "custom": (ring, VisitCounter(), 100),
    }


def build_planned_cases():
    """The model of each stored policy that is not an agent."""
    return {
        "blind": fm.envs.sysadmin(3),
        "table": fm.envs.sysadmin(3, horizon=4),
        "table-listed": fm.envs.sysadmin(3, capacity=24, horizon=4),
        "lookahead": fm.envs.sysadmin(4),
    }


def describe_policy(policy, env):
    """Every array that the documented members of a policy give."""
    sizes = env.spec.sizes
    if env.spec.states <= 2000:
        observations = np.indices(sizes).reshape(len(sizes), -1).T
    else:
        observations = np.pad(np.indices(sizes[:4]).reshape(4, -1).T, ((0, 0), (0, len(sizes) - 4)))
    learner, arrays = getattr(policy, "learner", policy), {}
    if hasattr(learner, "action_values"):
        arrays["action_values"] = policy.action_values(observations, 1)
    if learner is not policy and hasattr(learner, "weights"):
        arrays["weights"] = np.concatenate([np.ravel(x) for x in policy.weights.values()])
    if learner is not policy and hasattr(learner, "values"):
        arrays["values"] = policy.values
    if hasattr(learner, "learned_model"):
        arrays |= {"probabilities": policy.model.probabilities, "rewards": policy.model.rewards}
    return arrays


def run_stored_sweep(output_directory, seeds, **options):
    """The sweep in `finished` and `unfinished`."""
    learners = {"sarsa": L.Sarsa(), "factored-td": L.FactoredTD()}
    return fm.sweep(
        fm.envs.sysadmin(2, horizon=5),
        learners,
        seeds,
        40,
        grid={"epsilon": [0.1, 0.5]},
        points=4,
        out=output_directory,
        progress=False,
        **options,
    )
