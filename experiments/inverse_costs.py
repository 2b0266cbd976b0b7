"""Recover a map's state costs from sampled optimal paths, by gradients through the solve."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fmdp_jax as fm
from experiments.common import options, panels


def sampled_moves(solution, paths, random):
    """How often each pair of states was a move, over paths from uniform starts."""
    control = solution.controlled().toarray()
    counts, states = np.zeros(control.shape), random.integers(len(control), size=paths)
    while len(states := states[control[states].any(axis=1)]):
        following = random.multinomial(1, control[states]).argmax(axis=1)
        np.add.at(counts, (states, following), 1)
        states = following
    return counts


def main(arguments=None):
    given = options(__doc__, arguments)
    y, x = np.indices((10, 10))
    truth = 0.3 + 1.5 * np.exp(-((x - 5) ** 2 + (y - 4) ** 2) / 6)
    grid = fm.default_map(cost=truth, inertia=False)
    mdp = grid.to_mdp()
    counts = sampled_moves(fm.solve(grid), 20_000, np.random.default_rng(0))[
        mdp.sources, mdp.targets
    ]
    optimizer = optax.adam(0.05)

    def loss(log_costs):
        guess = dataclasses.replace(mdp, costs=jnp.exp(log_costs).clip(min=0.05))
        return -jnp.average(jnp.log(fm.solve(guess).controlled()), weights=counts)

    @jax.jit
    def improve(log_costs, state):
        change, state = optimizer.update(jax.grad(loss)(log_costs), state)
        return log_costs + change, state

    log_costs = jnp.zeros(mdp.shape)
    state = optimizer.init(log_costs)
    for _ in range(100 if given.quick else 500):
        log_costs, state = improve(log_costs, state)

    shown = grid.free & ~grid.goals
    found = grid.unflatten(np.exp(log_costs))
    figure, both = panels(1, 2)
    for axes, name, costs in zip(both, ("true costs", "recovered"), (truth, found), strict=True):
        image = axes.imshow(np.where(shown, costs, np.nan), vmin=0, vmax=2)
        axes.set_title(name)
    figure.colorbar(image)
    figure.savefig(given.out / "inverse-costs.png")
    return abs(found - truth)[shown].mean()


if __name__ == "__main__":
    print("mean absolute error:", main())
