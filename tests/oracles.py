"""Independent answers: the rules written plainly, in float64, sharing no code with the library."""

import itertools

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import spsolve
from scipy.special import logsumexp

STEPS = [step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]


def grid_problem(grid):
    """By (previous x, previous y, x, y): the cost, whether it ends, and log-weighted moves."""
    height, width = grid.free.shape
    costs, ends = (np.broadcast_to(x, (height, width)) for x in (grid.cost, grid.terminal_costs))

    def free(x, y):
        return 0 <= x < width and 0 <= y < height and bool(grid.free[y, x])

    def legal(x, y):
        enough = any if grid.cut_corners else all
        return [
            (dx, dy)
            for dx, dy in STEPS
            if free(x + dx, y + dy)
            and (not dx or not dy or enough([free(x + dx, y), free(x, y + dy)]))
        ]

    def preferred(x, y, dx, dy):
        if (dx, dy) in legal(x, y):
            return dx, dy
        if dx and dy and free(x + dx, y) != free(x, y + dy):
            keep = 0 if grid.absorptive else -1
            glance = (dx, dy * keep) if free(x + dx, y) else (dx * keep, dy)
            if glance in legal(x, y):
                return glance
        return None if grid.absorptive else (-dx, -dy)

    problem = {}
    for y, x in np.argwhere(grid.free).tolist():
        moves = legal(x, y)
        for bx, by in moves:
            best = preferred(x, y, -bx, -by) if grid.inertia and len(moves) > 1 else None
            chances = {
                move: 1 / len(moves)
                if best is None
                else grid.hp
                if move == best
                else (1 - grid.hp) / (len(moves) - 1)
                for move in moves
            }
            edges = {
                (x, y, x + dx, y + dy): np.log(chance) - grid.step_cost * np.hypot(dx, dy)
                for (dx, dy), chance in chances.items()
                if chance
            }
            goal = grid.goals[y, x]
            problem[x + bx, y + by, x, y] = (ends[y, x] if goal else costs[y, x], goal, edges)
    return problem


def first_exit(problem):
    """Bellman-Ford for a proper policy, then policy iteration."""
    number = {state: index for index, state in enumerate(problem)}
    cost, ends = (np.array([row[k] for row in problem.values()]) for k in (0, 1))
    width = max(len(row[2]) for row in problem.values())
    ahead, logs = np.zeros((len(cost), width), int), np.full((len(cost), width), -np.inf)
    for index, (_, _, edges) in enumerate(problem.values()):
        ahead[index, : len(edges)] = [number[state] for state in edges]
        logs[index, : len(edges)] = list(edges.values())
    v, old = np.where(ends, cost, np.inf), None
    while not np.array_equal(v, old):
        v, old = np.where(ends, cost, cost + (v[ahead] - logs).min(axis=1)), v
    live = np.isfinite(v) & ~ends
    for _ in range(100):
        logits = logs[live] - v[ahead[live]]
        onward = logsumexp(logits, axis=1)
        entries = np.repeat(np.arange(live.sum()), width), ahead[live].ravel()
        chances = np.exp(logits - onward[:, None]).ravel()
        control = scipy.sparse.csc_array((chances, entries), (live.sum(), len(v)))[:, live]
        step = spsolve(
            scipy.sparse.eye_array(live.sum(), format="csc") - control,
            cost[live] - onward - v[live],
        )
        v[live] += step
        if np.all(abs(step) <= 1e-9 * abs(v[live]) + 1e-12):
            return dict(zip(problem, v, strict=True))
    raise AssertionError("the reference did not converge")


def flat_optimum(transitions, rewards, discount, horizon=2000):
    """Backward induction on `[action, state, next]` and `[action, state]`."""
    v = np.zeros(transitions.shape[1])
    for _ in range(horizon):
        v = (rewards + discount * transitions @ v).max(axis=0)
    return v


def td_lambda(features, rewards, lasts, size, alpha, gamma, decay, kind):
    """Dense TD(λ) on pairs of active entries, as Sutton and Barto write it. `lasts` terminate."""
    weights, trace, foreseen = np.zeros(size), np.zeros(size), 0
    for (before, after), reward, last in zip(features, rewards, lasts, strict=True):
        x, step = np.isin(np.arange(size), before) * 1.0, alpha / len(before)
        value, ahead = weights @ x, 0 if last else weights[after].sum()
        error, trace = reward + gamma * ahead - value, gamma * decay * trace
        if kind == "dutch":
            trace += (1 - step * trace @ x) * x
            weights += step * (error + value - foreseen) * trace - step * (value - foreseen) * x
        else:
            trace = np.maximum(trace, x) if kind == "replacing" else trace + x
            weights += step * error * trace
        trace, foreseen = trace * (not last), ahead
    return weights
