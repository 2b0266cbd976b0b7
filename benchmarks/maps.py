"""Seeded maps of three kinds. Each has its goal in the last free cell."""

import numpy as np

import fmdp_jax as fm


def open_map(side, seed=0):
    return np.ones((side, side), bool)


def rooms(side, seed=0, room=8):
    """Square rooms with one door in each wall."""
    random, free = np.random.default_rng(seed), np.ones((side, side), bool)
    free[room::room] = free[:, room::room] = False
    for view in (free, free.T):
        for wall in range(room, side, room):
            for start in range(0, side - 1, room):
                view[wall, random.integers(start + 1, min(start + room, side))] = True
    return free


def maze(side, seed=0):
    """Corridors one cell wide, dug depth first."""
    random, free = np.random.default_rng(seed), np.zeros((side, side), bool)
    free[0, 0], path = True, [(0, 0)]
    while path:
        y, x = path[-1]
        near = ((y + 2, x), (y - 2, x), (y, x + 2), (y, x - 2))
        fresh = [c for c in near if min(c) >= 0 and max(c) < side and not free[c]]
        if fresh:
            path.append(fresh[random.integers(len(fresh))])
            free[path[-1]] = free[(y + path[-1][0]) // 2, (x + path[-1][1]) // 2] = True
        else:
            path.pop()
    return free


def with_goal(free, **options):
    goals = np.zeros_like(free)
    goals[tuple(np.argwhere(free)[-1])] = True
    return fm.Grid(free, goals, **options)


def as_text(grid):
    cells = np.where(grid.goals, "G", np.where(grid.free, ".", "#"))
    return "\n".join(map("".join, cells))
