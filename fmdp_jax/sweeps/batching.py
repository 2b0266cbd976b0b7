"""Which cells share a compiled program, and how their runs are cut into chunks."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fmdp_jax.core.protocols import Spec
from fmdp_jax.core.pytree import Capacity
from fmdp_jax.runtime.backends import Backend
from fmdp_jax.sweeps.cells import Cell

# Settings up to this size may be copied to each run; larger ones are shared by a whole chunk.
COPIED_ELEMENTS = 256
# Padding may make a run this large, or else this many times its own size.
FREE_BYTES, PADDING_FACTOR = 2**20, 4
LANE_MULTIPLE = 8


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    shared: bool

    @classmethod
    def of(cls, column: Sequence[np.ndarray]) -> Leaf:
        """One setting, from its value in each cell. Numbers are never shared; equal arrays are."""
        first = column[0]
        shared = first.size > COPIED_ELEMENTS or (
            first.ndim > 0 and all(np.array_equal(first, other) for other in column[1:])
        )
        kind = np.result_type(*{value.dtype for value in column})
        return cls(first.shape, jax.dtypes.canonicalize_dtype(kind), shared)


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that shapes one run's program: the structure of `(env, learner)` and the padded spec."""

    tree: Any
    leaves: tuple[Leaf, ...]
    spec: Spec

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self.leaves]

    @property
    def template(self) -> tuple[Any, Any]:
        """The environment and the learner, with zeros for their numbers."""
        return self.tree.unflatten([0] * len(self.leaves))

    @property
    def limit(self) -> float:
        return getattr(type(self.template[1]), "divergence_limit", math.inf)

    def __reduce__(self) -> tuple[Any, ...]:
        # Instances travel, not the tree, since unpickling them registers their classes.
        return _signature, (self.template, self.leaves, self.spec)


def _signature(template: Any, leaves: tuple[Leaf, ...], spec: Spec) -> Signature:
    return Signature(jax.tree.structure(template), leaves, spec)


class Chunk(NamedTuple):
    """Runs that go through one program together. A run is a cell's number and a seed."""

    signature: Signature
    runs: list[tuple[int, int]]
    settings: dict[int, list[np.ndarray]]
    lanes: int
    backend: Backend

    def arguments(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Each lane's settings and seed. Spare lanes repeat the last run."""
        cells, seeds = zip(*self.runs, *self.runs[-1:] * (self.lanes - len(self.runs)), strict=True)
        position_of = {cell: position for position, cell in enumerate(self.settings)}
        positions = np.array([position_of[cell] for cell in cells])
        # An array that both the environment and the learner hold is converted once.
        converted: dict[int, np.ndarray] = {}
        settings = []
        for leaf, *values in zip(self.signature.leaves, *self.settings.values(), strict=True):
            if leaf.shared and id(values[0]) not in converted:
                converted[id(values[0])] = values[0].astype(leaf.dtype, order="C", copy=False)
            settings.append(
                converted[id(values[0])] if leaf.shared else np.array(values, leaf.dtype)[positions]
            )
        return settings, np.array(seeds, np.int32)


class Batch(NamedTuple):
    """Cells, by number, under one signature with the usual capacities, and one with the full."""

    signature: Signature
    full: Signature
    settings: dict[int, list[np.ndarray]]
    backend: Backend = "xla"

    def in_full(self) -> Batch:
        return self._replace(signature=self.full)

    def chunk(self, runs: list[tuple[int, int]], lanes: int) -> Chunk:
        settings = {cell: self.settings[cell] for cell, _ in runs}
        return Chunk(self.signature, runs, settings, lanes, self.backend)

    def chunks(
        self, runs: Iterable[tuple[int, int]], most_lanes: int, workers: int, devices: int
    ) -> list[Chunk]:
        """Equal chunks, so that they share one compilation and keep every worker busy."""
        is_single = len(self.settings) == 1
        sharing = {cell: "" if is_single else digest(*self._shared(cell)) for cell in self.settings}
        piles: dict[str, list[tuple[int, int]]] = {}
        for run in runs:
            if run[0] in sharing:
                piles.setdefault(sharing[run[0]], []).append(run)
        if not piles:
            return []
        largest, workers = max(map(len, piles.values())), -(-workers // len(piles))
        pieces = workers * -(-largest // (workers * most_lanes))
        multiple = devices * (LANE_MULTIPLE if most_lanes >= LANE_MULTIPLE * devices else 1)
        lanes = multiple * max(min(-(-largest // (pieces * multiple)), most_lanes // multiple), 1)
        return [
            self.chunk(pile[first : first + lanes], lanes)
            for pile in piles.values()
            for first in range(0, len(pile), lanes)
        ]

    def _shared(self, cell: int) -> list[np.ndarray]:
        pairs = zip(self.settings[cell], self.signature.leaves, strict=True)
        return [value for value, leaf in pairs if leaf.shared]


def batches(cells: Sequence[Cell]) -> list[Batch]:
    """Group cells of one structure, unless padding would waste much memory."""
    settings = [list(map(_as_array, jax.tree.leaves(cell[:2]))) for cell in cells]
    kinds: dict[Any, list[int]] = {}
    for number, cell in enumerate(cells):
        structure = jax.tree.structure(cell[:2], is_leaf=_is_capacity)
        shapes = tuple(leaf.shape for leaf in settings[number])
        kinds.setdefault((structure, shapes, cell.spec.names, cell.spec.actions), []).append(number)

    def joined(numbers: list[int], usual: bool = True) -> Signature:
        # Less room is safe only for a learner that says when it has run out.
        usual = usual and hasattr(cells[numbers[0]].learner, "overflowed")
        widest = functools.partial(_widest, usual)
        padded = jax.tree.map(widest, *(cells[n][:2] for n in numbers), is_leaf=_is_capacity)
        leaves = tuple(map(Leaf.of, zip(*(settings[n] for n in numbers), strict=True)))
        sizes = tuple(map(max, zip(*(cells[n].spec.sizes for n in numbers), strict=True)))
        spec = dataclasses.replace(cells[numbers[0]].spec, sizes=sizes)
        return Signature(jax.tree.structure(padded), leaves, spec)

    def group(numbers: list[int]) -> list[list[int]]:
        padded = agent_bytes(joined(numbers))
        if padded <= FREE_BYTES:
            return [numbers]
        own = {number: agent_bytes(joined([number])) for number in numbers}
        small = [number for number in numbers if own[number] * PADDING_FACTOR < padded]
        if len(small) == len(numbers):
            small.remove(max(numbers, key=own.__getitem__))
        return [*group(small), [n for n in numbers if n not in small]] if small else [numbers]

    return [
        Batch(joined(numbers), joined(numbers, usual=False), {n: settings[n] for n in numbers})
        for kind in kinds.values()
        for numbers in group(kind)
    ]


@functools.lru_cache(maxsize=256)
def agent_bytes(signature: Signature) -> int:
    agent = jax.eval_shape(
        lambda leaves: signature.tree.unflatten(leaves)[1].init(signature.spec), signature.arguments
    )
    return tree_bytes(agent)


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def digest(*things: Any) -> str:
    """A short hash of arrays and text."""
    hashed = hashlib.sha256()
    for thing in map(np.asarray, things):
        hashed.update(f"{thing.dtype}{thing.shape}".encode())
        hashed.update(np.ascontiguousarray(thing).data)
    return hashed.hexdigest()[:24]


def _is_capacity(node: Any) -> bool:
    return isinstance(node, Capacity)


def _widest(usual: bool, *nodes: Any) -> Any:
    if not _is_capacity(nodes[0]):
        return nodes[0]
    return Capacity(max(node.usual if usual and node.usual else node.size for node in nodes))


def _as_array(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{leaf!r} is not a number; declare its field with fmdp_jax.static()")
    if (
        array.dtype.kind in "iu"
        and array.dtype.itemsize > 4
        and array.size
        and abs(array).max() >= 2**31
    ):
        raise ValueError(f"{abs(array).max():,} is too large for a 32-bit setting")
    return array
