"""A learner's state as the arrays of policy file format 1.

The keys here are fixed by that format. When a field of a state class is renamed, only the attribute
that a key maps to changes.
"""

import copy
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fmdp_jax.core.scopes import Stack
from fmdp_jax.learners.evaluation import EvaluationState
from fmdp_jax.learners.factored_td import FactoredTDState
from fmdp_jax.learners.features import LocalFeatures, StackedFeatures, VisitedFeatures
from fmdp_jax.learners.sarsa import SarsaState
from fmdp_jax.learners.td import Estimate
from fmdp_jax.learners.traces import DenseTrace, SparseTrace, Trace
from fmdp_jax.learners.v_table import VTableState
from fmdp_jax.learners.weights import Weights
from fmdp_jax.learners.z_learning import ZState
from fmdp_jax.models.blueprints import ScopeModel
from fmdp_jax.models.counts import FactoredCounts
from fmdp_jax.models.successors import SuccessorCounts

ROOT = "state"

# For each built-in class, from a part of a stored key to the attribute that holds it.
FIELDS: dict[type, dict[str, str]] = {
    SarsaState: {"estimate": "estimate", "next_action": "next_action"},
    EvaluationState: {"estimate": "estimate", "step": "step"},
    VTableState: {"estimate": "estimate", "model": "model"},
    FactoredTDState: {"estimate": "estimate", "model": "model", "rewards": "rewards"},
    ZState: {"v": "v", "steps": "steps", "weight": "weight"},
    Estimate: {
        "features": "features",
        "trace": "trace",
        "rows": "rows",
        "fresh": "fresh",
        "foreseen": "previous_value",
    },
    LocalFeatures: {},
    StackedFeatures: {"stack": "stack", "live": "live"},
    Stack: {"variables": "variables", "strides": "strides", "offsets": "offsets"},
    VisitedFeatures: {"directory": "directory", "used": "used"},
    DenseTrace: {"table": "table", "eligibility": "eligibility"},
    SparseTrace: {
        "table": "table",
        "entries": "entries",
        "held": "held",
        "eligibility": "eligibility",
    },
    Weights: {"values": "values", "optimizer": "optimizer"},
    ScopeModel: {"transitions": "transitions"},
    FactoredCounts: {"counts": "counts"},
    SuccessorCounts: {
        "edges": "edges",
        "counts": "counts",
        "links": "links",
        "tries": "tries",
        "rewards": "rewards",
        "used": "used",
    },
}


class MismatchError(ValueError):
    """The arrays are not the state of this learner."""


def write_state(node: Any, key: str = ROOT) -> dict[str, np.ndarray]:
    """Anything that is not of a built-in class, such as a user's state, is stored by its paths."""
    arrays: dict[str, Any] = {}
    if type(node) not in FIELDS:
        for path, child in _list_children(node):
            child_key = key + jax.tree_util.keystr(path)
            arrays |= write_state(child, child_key) if path else {key: np.asarray(child)}
        return arrays
    if isinstance(node, SparseTrace):
        node, arrays = _add_head_slot(node), {f"{key}.head": np.int32(0)}
    for name, attribute in FIELDS[type(node)].items():
        arrays |= write_state(getattr(node, attribute), f"{key}.{name}")
    return arrays


def read_state(arrays: Mapping[str, np.ndarray], template: Any) -> Any:
    """`template` is the learner's initial state, or its shapes."""
    unread = {key: array for key, array in arrays.items() if key.startswith(ROOT)}
    state = _read_node(unread, template, ROOT)
    if unread:
        raise MismatchError(f"it also holds {next(iter(unread))}")
    return state


def _list_children(node: Any) -> list[tuple[Any, Any]]:
    return jax.tree.leaves_with_path(node, lambda child: type(child) in FIELDS)


def _read_node(unread: dict[str, np.ndarray], template: Any, key: str) -> Any:
    if isinstance(template, Estimate):
        template = copy.replace(template, trace=_convert_trace(unread, template, f"{key}.trace"))
    if isinstance(template, FactoredCounts) and (name := f"{key}.counts") in unread:
        action_count = template.counts.shape[-1]
        if unread[name].shape[-1] == _round_up(action_count):
            unread[name] = unread[name][..., :action_count]
    if type(template) in FIELDS:
        fields = {
            attribute: _read_node(unread, getattr(template, attribute), f"{key}.{name}")
            for name, attribute in FIELDS[type(template)].items()
        }
        return copy.replace(template, **fields)
    children = [
        _read_node(unread, child, key + jax.tree_util.keystr(path))
        if path
        else _take_array(unread, key, np.shape(child))
        for path, child in _list_children(template)
    ]
    structure = jax.tree.structure(template, lambda child: type(child) in FIELDS)
    return jax.tree.unflatten(structure, children)


def _take_array(unread: dict[str, np.ndarray], key: str, shape: tuple[int, ...]) -> jax.Array:
    if key not in unread:
        raise MismatchError(f"it has no {key}")
    if (array := unread.pop(key)).shape != shape:
        raise MismatchError(f"{key} has shape {array.shape}, not {shape}")
    return jnp.asarray(array)


def _round_up(count: int) -> int:
    """A file may pad a table's rows, and the actions of counts, to a multiple of 8."""
    return -(-count // 8) * 8


def _add_head_slot(trace: SparseTrace) -> SparseTrace:
    """The file holds a ring, whose slot `head` is free, and a spare last entry in the table."""
    size = len(trace.table.values)

    def pad_axis(array: Any, widths: list[tuple[int, int]], value: int = 0) -> np.ndarray:
        return np.pad(array, widths + [(0, 0)] * (array.ndim - len(widths)), constant_values=value)

    table = jax.tree.map(lambda x: pad_axis(x, [(0, 1)]), trace.table)
    held, eligibility = jax.tree.map(lambda x: pad_axis(x, [(0, 0), (1, 0)]), trace[2:])
    entries: Any = pad_axis(trace.entries, [(0, 0), (1, 0)], size)
    return SparseTrace(table, entries, held, eligibility)


def _convert_trace(unread: dict[str, np.ndarray], estimate: Estimate, key: str) -> Trace:
    """Remove the padding and the free slot from the stored trace, and return its shapes.

    It keeps the form that it was stored in, whichever the learner would choose.
    """
    table, head = estimate.trace.table, unread.pop(f"{key}.head", None)
    size, is_ring = len(table.values), head is not None
    padded_size = _round_up(size // estimate.columns) * estimate.columns
    for name, array in unread.items():
        if name.startswith(f"{key}.table") or (name == f"{key}.eligibility" and not is_ring):
            if array.shape[:1] in [(size + is_ring,), (padded_size + is_ring,)]:
                unread[name] = array[:size]
        elif name.startswith(key) and head is not None:
            queue = np.roll(array, -head, axis=1)[:, 1:]
            unread[name] = np.minimum(queue, size) if name == f"{key}.entries" else queue
    if not is_ring:
        return DenseTrace(table, table.values)
    slots: Any = unread.get(f"{key}.entries", np.zeros((0, 0)))
    held = jax.tree.map(lambda x: np.empty(slots.shape + x.shape[1:]), table)
    return SparseTrace(table, slots, held, slots)
