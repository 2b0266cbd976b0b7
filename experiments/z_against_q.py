"""Z-learning beside Q-learning on an ordinary MDP with the same optimal values (Todorov, 2006).

In that MDP, action a draws the successor from the optimal distribution shifted round by a places,
and costs what that control would cost.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import rel_entr, softmax

import fmdp_jax as fm
from experiments.common import COLOURS, options, panels


@fm.pytree
class Matching:
    inner: fm.envs.LinearEnv
    cumulative: np.ndarray
    costs: np.ndarray
    metric, draws = "error", 1

    @property
    def spec(self):
        return self.inner.spec

    def reset(self, noise):
        return self.inner.reset(noise)

    def step(self, state, action, noise):
        successor = (self.cumulative[state, action] <= noise[0]).sum()
        after, seen = self.inner.step(state, successor, noise)
        return after, seen._replace(reward=-self.costs[state, action])

    def score(self, q):
        return self.inner.score(-q.max(axis=1, where=self.inner.passive > 0, initial=-jnp.inf))


@fm.pytree
class ScoredQ(fm.learners.QLearning):
    states: int = fm.static(default=0)

    def values(self, state):
        return jax.vmap(self.action_values, (None, 0))(state, jnp.arange(self.states)[:, None])


def matching(env):
    states, width = env.passive.shape
    cumulative, costs = np.ones((states, width, width)), np.zeros((states, width))
    for state in np.flatnonzero(np.isnan(env.ends)):
        count = np.count_nonzero(env.passive[state])
        passive = env.passive[state, :count]
        best = softmax(np.log(passive) - env.exact[env.successors[state, :count]])
        for action in range(count):
            control = np.roll(best, action)
            cumulative[state, action, : count - 1] = np.cumsum(control)[:-1]
            costs[state, action] = env.costs[state, 0] + rel_entr(control, passive).sum()
    return Matching(env, cumulative, costs)


def main(arguments=None):
    given = options(__doc__, arguments)
    env, steps = fm.envs.LinearEnv.of(fm.default_map()), 1000 if given.quick else 300_000
    ordinary, q = matching(env), functools.partial(ScoredQ, discount=1.0, states=env.spec.states)
    rates = {"c": [2e3, 5e3, 2e4, 1e5, 1e9]}, {"learning_rate": [0.05, 0.1, 0.2, 0.4, 0.8]}
    contenders = {
        "Z, greedy": (env, fm.learners.ZLearning(), rates[0]),
        "Z, random": (env, fm.learners.ZLearning("random"), rates[0]),
        "Q, ε-greedy": (ordinary, q(epsilon=0.1), rates[1]),
        "Q, random": (ordinary, q(epsilon=1.0), rates[1]),
    }
    figure, axes = panels()
    axes.set_prop_cycle(color=COLOURS)
    finals = {}
    for (name, (world, learner, grid)), style in zip(
        contenders.items(), ("-", "--", "-.", ":"), strict=True
    ):
        tuned = fm.tune(
            world, learner, given.seeds, steps, grid=grid, tuning_seeds=min(given.seeds, 16)
        )
        curve = tuned.results.band().estimate.squeeze()
        axes.semilogy(curve.step, curve, style, label=name)
        finals[name] = curve[-1].item(), *tuned.settings.values()
    axes.set(xlabel="steps", ylabel="error", ylim=(2e-3, 1.5))
    axes.legend(frameon=False)
    figure.savefig(given.out / "z-against-q.png")
    return finals


if __name__ == "__main__":
    print(main())
