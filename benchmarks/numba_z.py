"""Z-learning in the log domain as a hand-written Numba loop, one seed per call."""

import numpy as np

from benchmarks.numba_new_ties import compiled


def world(env):
    live = np.isnan(env.ends)
    return (
        env.successors.astype(np.int32),
        env.passive.astype(np.float32),
        env.costs.astype(np.float32),
        np.count_nonzero(env.passive, axis=1),
        np.flatnonzero(live),
        live,
        np.where(live, 0, env.ends).astype(np.float32),
        env.exact,
    )


def z_learning(policy):
    passive_policy, random_policy, greedy = (policy == p for p in ("passive", "random", "greedy"))

    @compiled
    def run(world, seed, steps, c, epsilon):
        successors, passive, costs, degrees, starts, live, v, exact = world
        np.random.seed(seed)
        v, weights, state = v.copy(), np.zeros(successors.shape[1], np.float32), starts[0]
        for t in range(1, steps + 1):
            degree, move, uniform = degrees[state], 0, np.random.random()
            if passive_policy:
                while move < degree - 1 and uniform >= passive[state, move]:
                    uniform, move = uniform - passive[state, move], move + 1
                ratio = np.float32(1)
            elif random_policy:
                move = int(uniform * degree)
                ratio = passive[state, move] * np.float32(degree)
            else:
                least, whole = np.float32(1e30), np.float32(0)
                for k in range(degree):
                    weights[k] = costs[state, k] + v[successors[state, k]]
                    least = min(least, weights[k])
                for k in range(degree):
                    ahead = weights[k]
                    weights[k] = (
                        passive[state, k] * np.exp(least - ahead) if greedy else ahead == least
                    )
                    whole += weights[k]
                if not greedy:
                    for k in range(degree):
                        weights[k] = weights[k] * (1 - epsilon) / whole + epsilon / degree
                    whole = np.float32(1)
                uniform *= whole
                while move < degree - 1 and uniform >= weights[move]:
                    uniform, move = uniform - weights[move], move + 1
                ratio = passive[state, move] * whole / weights[move]
            following, eta = successors[state, move], np.float32(c / (c + t))
            own, target = v[state], costs[state, move] + v[following]
            if own < target:
                v[state] = own - np.log(np.float32(1) - eta + eta * ratio * np.exp(own - target))
            else:
                v[state] = target - np.log(
                    (np.float32(1) - eta) * np.exp(target - own) + eta * ratio
                )
            state = following if live[following] else starts[int(np.random.random() * len(starts))]
        return np.abs(v[starts] - exact[starts]).sum() / exact[starts].sum()

    return run
