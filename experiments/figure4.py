"""New Ties, Figure 4: where the agent spends its decisions, with and without a home penalty."""

import numpy as np

import fmdp_jax as fm
from experiments.common import COLOURS, options, panels


@fm.pytree
class Tracked(fm.envs.NewTies):
    def step(self, state, action, noise):
        state, seen = super().step(state, action, noise)
        fifths = {f"fifth{k}": self.home_level(state) == k for k in range(5)}
        return state, seen._replace(metrics=seen.metrics | fifths)


def main(arguments=None):
    given = options(__doc__, arguments)
    envs = {f"penalty {cost}": Tracked(home=True, home_penalty=cost) for cost in (0.0, 0.1)}
    results = fm.sweep(envs, fm.learners.FactoredTD(), given.seeds, 400 if given.quick else 20_000)
    shares = results.final.mean(("learner", "seed")).to_pandas()
    figure, axes = panels()
    for index, name in enumerate(envs):
        heights = shares.filter(like="fifth").loc[name]
        axes.bar(np.arange(5) + 0.8 + 0.4 * index, heights, 0.4, color=COLOURS[index], label=name)
    axes.set(xlabel="distance from home, in fifths", ylabel="share of decisions")
    axes.legend(frameon=False)
    figure.savefig(given.out / "figure4.png")
    return shares


if __name__ == "__main__":
    print(main().to_string())
