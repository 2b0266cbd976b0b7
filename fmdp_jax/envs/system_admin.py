"""SysAdmin, after Guestrin, Koller, Parr and Venkataraman (2003)."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fmdp_jax.core.checks import check_count
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.tables import MAX_VARIABLES, Table

# The chance of being up next, by [itself up, its parents all up].
UP = np.array([[0.0238, 0.0475], [0.475, 0.95]])
MOST_PARENTS = 20


def sysadmin(
    machines: int,
    topology: str | Iterable[tuple[int, int]] = "ring",
    discount: float = 0.95,
    horizon: int | None = None,
    capacity: int | None = None,
) -> FactoredMDP:
    """Machines that fail and drag others down. Each that is up earns 1; all start up.

    Action 0 waits, and action `i + 1` reboots machine `i`, which is then up for certain.

    Args:
        topology: `"ring"`, `"star"`, or `(parent, child)` links. With several parents, the chance
            of being up is linear in the share of them that are.
        capacity: Pads the model with idle machines. Rings or stars of one capacity share a compiled
            program in a sweep, and padding changes no run.
    """
    check_count("machines", machines, 1, MAX_VARIABLES)
    padded, capacity = capacity is not None, machines if capacity is None else capacity
    check_count("capacity", capacity, machines, MAX_VARIABLES)
    names = [f"m{index}" for index in range(capacity)]
    parents = _parents(topology, machines, capacity)
    transitions, rewards = {}, []
    for index, name in enumerate(names):
        working = index < machines
        share = np.indices((2,) * len(parents[index])).mean(axis=0) if parents[index] else 1.0
        up = np.stack([low + (high - low) * share for low, high in UP]) * working
        transitions[name] = [
            Table([name, *(names[p] for p in parents[index])], np.stack([1 - up, up], axis=-1)),
            Table([], [0, 1], actions=[f"reboot {name}"]),
        ]
        rewards.append(Table(name, [0, 1], actions=None if working else []))
    actions = ["wait", *(f"reboot {name}" for name in names)]
    illegal = [Table([], True, actions[machines + 1 :])] if padded else []
    start = dict.fromkeys(names[:machines], 1)
    return FactoredMDP.create(
        dict.fromkeys(names, 2), actions, transitions, rewards, start, discount, horizon, illegal
    )


def _parents(topology: Any, machines: int, capacity: int) -> list[list[int]]:
    if not isinstance(topology, str):
        links = [(parent, child) for parent, child in topology]
        check_count("a linked machine", np.array(links) if links else 0, 0, machines - 1)
    elif topology == "ring":
        links = [((child - 1) % machines, child) for child in range(machines)]
        links += [(child - 1, child) for child in range(machines, capacity)]
    elif topology == "star":
        links = [(0, child) for child in range(1, capacity)]
    else:
        raise ValueError(f"unknown topology {topology!r}; give ring, star or a list of links")
    parents: list[list[int]] = [[] for _ in range(capacity)]
    for parent, child in sorted(set(links)):
        if parent != child:
            parents[child].append(parent)
    check_count("a machine's number of parents", list(map(len, parents)), 0, MOST_PARENTS)
    return parents
