"""How a solve ended. On the device this is data; on the host a failure is an exception."""

import enum
from typing import Any

import jax


class Status(enum.IntEnum):
    CONVERGED = 0
    OUT_OF_SWEEPS = 1
    IMPRECISE = 2
    INVALID = 3


REMEDIES = {
    Status.OUT_OF_SWEEPS: "the iteration ran out of sweeps; raise max_sweeps or change the method",
    Status.IMPRECISE: "rounding keeps the error bound above the tolerance",
    Status.INVALID: "a setting is outside the range that this method handles",
}


class SolveError(ValueError):
    """A solver could not certify its answer."""


def require_convergence(status: Any, error_bound: Any) -> None:
    if status != Status.CONVERGED:
        raise SolveError(f"{REMEDIES[Status(int(status))]} (error bound {float(error_bound):.2g})")


def is_traced(tree: Any) -> bool:
    """Whether this is inside `jit`, `vmap` or `grad`, where values cannot be inspected."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
