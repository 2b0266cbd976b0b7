"""Regret on ring SysAdmin against steps of experience: tabular, factored TD, and learn-then-plan.

Regret is the optimal value less the exact value of the agent's greedy policy.
"""

import numpy as np

import fmdp_jax as fm
from experiments.common import COLOURS, options, panels


def main(arguments=None):
    given = options(__doc__, arguments, seeds=10)
    model = fm.envs.sysadmin(3 if given.quick else 8)
    marks = [300] if given.quick else [100, 300, 1000, 3000, 10_000, 30_000]
    learners = {"Q-table": fm.learners.QLearning(), "factored TD": fm.learners.FactoredTD()}
    grid = {"learning_rate": [0.03, 0.1, 0.3], "epsilon": [0.03, 0.1, 0.3], "trace_decay": [0, 0.8]}
    grid["initial_value"] = [0.0] if given.quick else [0.0, 100.0, 160.0]
    settings = fm.tune(
        model, learners, 1, marks[-1], grid=grid, tuning_seeds=min(given.seeds, 16)
    ).settings
    tabular, factored = (type(learner)(**settings[name]) for name, learner in learners.items())
    optimum = fm.value_iteration(model).value

    def regrets(steps, seed):
        agents = [fm.train(model, learner, steps, seed) for learner in (tabular, factored)]
        planned = fm.value_iteration(agents[1].model, 1e-4).policy
        return [optimum - fm.evaluate(model, policy, 1e-6).value for policy in (*agents, planned)]

    found = fm.interval(
        np.swapaxes([[regrets(m, seed) for seed in range(given.seeds)] for m in marks], 0, 1)
    )
    figure, axes = panels()
    for index, name in enumerate([*learners, "learn, then plan"]):
        axes.loglog(
            marks, found.estimate[:, index], marker="osD"[index], color=COLOURS[index], label=name
        )
        axes.fill_between(
            marks, found.low[:, index], found.high[:, index], color=COLOURS[index], alpha=0.2
        )
    axes.set(xlabel="steps", ylabel=f"regret (the optimum is {optimum:.0f})")
    axes.legend(frameon=False)
    figure.savefig(given.out / "regret.png")
    return found.estimate


if __name__ == "__main__":
    print(main().round(2))
