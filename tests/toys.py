"""Small environments and models with known answers."""

import jax.numpy as jnp
import numpy as np

import fmdp_jax as fm


@fm.pytree
class Corridor:
    """Three steps from 0 to 3, the last one paying `prize`."""

    prize: float = 1.0
    spec = fm.Spec(("x",), (4,), 1)

    def reset(self, key):
        return jnp.int32(0), fm.TimeStep(jnp.zeros(1, int))

    def step(self, x, action, key):
        return x + 1, fm.TimeStep(x[None] + 1, self.prize * (x == 2), terminated=x == 2)


def forest(discount):
    transitions = [[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3]
    rewards = [[0, 0], [0, 1], [4, 2]]
    return fm.from_arrays(transitions, rewards, layout="pymdptoolbox", discount=discount)


def random_model(seed, sizes=(2, 3, 2), actions=3, banned=False, **objective):
    """A factored model with per-action parents, and its flat arrays by brute force."""
    random, names = np.random.default_rng(seed), [f"x{i}" for i in range(len(sizes))]
    states = np.array(list(np.ndindex(*sizes)))
    flat, paid = np.ones((actions, len(states), len(states))), np.zeros((actions, len(states)))
    transitions, rewards = {name: [] for name in names}, []
    for action, variable in np.ndindex(actions, len(sizes)):
        scope = random.permutation(len(sizes))[: random.integers(3)]
        shape, where = [sizes[v] for v in scope], tuple(states[:, scope].T)
        table, reward = random.dirichlet(np.ones(sizes[variable]), shape), random.normal(size=shape)
        transitions[names[variable]].append(fm.Table([names[v] for v in scope], table, [action]))
        rewards.append(fm.Table([names[v] for v in scope], reward, [action]))
        flat[action] *= table[where][..., states[:, variable]]
        paid[action] += reward[where]
    illegal = [fm.Table(["x0", "action"], lambda x, action: action == x)] * banned
    if banned:
        paid[states[:, 0], np.arange(len(states))] = -np.inf
    variables = dict(zip(names, sizes, strict=True))
    return (
        fm.FactoredMDP.create(
            variables, actions, transitions, rewards, illegal=illegal, **objective
        ),
        flat,
        paid,
    )


def quiet_sweep(*arguments, **options):
    return fm.sweep(*arguments, progress=False, **options)
