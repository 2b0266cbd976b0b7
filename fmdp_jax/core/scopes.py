"""Local tables: a function of many variables as a sum of small tables in one flat array."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import take_rows
from fmdp_jax.core.protocols import Scope, Spec
from fmdp_jax.core.pytree import pytree, static

MAX_ENTRIES = 2**28
MAX_LEVELS = 2**24


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each scope's table lies. A scope is a tuple of positions in `sizes`."""

    scopes: tuple[tuple[int, ...], ...]
    sizes: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def over_states(cls, spec: Spec, scopes: Sequence[Scope]) -> Self:
        return cls._named(spec.names, spec.sizes, scopes)

    @classmethod
    def over_transitions(cls, spec: Spec, scopes: Sequence[Scope]) -> Self:
        """Scopes over the variables, then their next values (`"x'"`), then `"action"`."""
        names = (*spec.names, *(f"{name}'" for name in spec.names), "action")
        return cls._named(names, (*spec.sizes, *spec.sizes, spec.actions), scopes)

    @classmethod
    def _named(
        cls, names: tuple[str, ...], sizes: tuple[int, ...], scopes: Sequence[Scope]
    ) -> Self:
        position = {name: index for index, name in enumerate(names)}
        for scope in scopes:
            if unknown := [name for name in scope if name not in position]:
                raise ValueError(
                    f"scope {tuple(scope)} names {unknown[0]!r}; "
                    f"the variables are {', '.join(names)}"
                )
            if len(set(scope)) < len(scope):
                raise ValueError(f"scope {tuple(scope)} names a variable twice")
        return cls(tuple(tuple(position[name] for name in s) for s in scopes), sizes, names)

    @property
    def named(self) -> list[tuple[str, ...]]:
        return [tuple(self.names[variable] for variable in scope) for scope in self.scopes]

    @functools.cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(self.sizes[variable] for variable in scope) for scope in self.scopes]

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Where each table starts, then the total size."""
        return list(itertools.accumulate(map(math.prod, self.shapes), initial=0))

    @property
    def size(self) -> int:
        return self.offsets[-1]

    def check_size(self, columns: int = 1) -> None:
        if self.size * columns > MAX_ENTRIES:
            widest = max(self.scopes, key=lambda scope: math.prod(self.sizes[v] for v in scope))
            raise ValueError(
                f"the scopes need {self.size * columns:,} table entries and the limit is "
                f"{MAX_ENTRIES:,}; the largest is over {', '.join(self.names[v] for v in widest)}"
            )

    def rows(self, values: Array) -> Array:
        """The active entry of each table, given every variable's value."""
        entries: Array = Stack.of(self).rows(values)
        return entries

    def list_tables(self, flat: Any) -> list[Any]:
        """Each scope's table, with an axis per variable before any further axes of `flat`."""
        bounds = zip(self.shapes, itertools.pairwise(self.offsets), strict=True)
        return [flat[start:end].reshape(shape + flat.shape[1:]) for shape, (start, end) in bounds]

    def split(self, flat: Any) -> dict[tuple[str, ...], Any]:
        return dict(zip(self.named, self.list_tables(flat), strict=True))


@pytree
class Stack:
    """A layout as data, so that a program's size does not grow with the number of tables.

    `variables` and `strides` are by `[position in the scope, table]`.
    """

    variables: Any
    strides: Any
    offsets: Any
    size: int = static()

    @classmethod
    def of(cls, layout: Layout, tables: Any = slice(None)) -> Self:
        """The layout's tables, or those that `tables` selects."""
        layout.check_size()
        variables = np.zeros((max([1, *map(len, layout.scopes)]), len(layout.scopes)), np.int32)
        steps = np.zeros_like(variables)
        for table, (scope, shape) in enumerate(zip(layout.scopes, layout.shapes, strict=True)):
            variables[: len(scope), table], steps[: len(scope), table] = scope, strides(shape)
        offsets = np.array(layout.offsets[:-1], np.int32)
        return cls(variables[:, tables], steps[:, tables], offsets[tables], layout.size)

    def rows(self, values: Any) -> Any:
        """From `[variable, ...]` to `[table, ...]`. NumPy arrays stay on the host."""
        trailing_axes = (..., *[None] * (values.ndim - 1))
        offsets, steps = self.offsets[trailing_axes], self.strides[trailing_axes]
        if isinstance(values, np.ndarray):
            return sum((values[v] * s for v, s in zip(self.variables, steps, strict=True)), offsets)
        return offsets + (take_rows(values, self.variables) * steps).sum(axis=0, dtype=jnp.int32)


def all_states(sizes: Sequence[int]) -> Array:
    """By `[variable, state]`, with states in row-major order."""
    return jnp.stack(jnp.unravel_index(jnp.arange(math.prod(sizes), dtype=jnp.int32), sizes))


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def words(scope: Iterable[int], sizes: Sequence[int]) -> list[dict[int, int]]:
    """The scope's variables and their strides, in runs whose joint values fit an int32."""
    runs: list[list[int]] = [[]]
    for variable in scope:
        if math.prod(sizes[v] for v in (*runs[-1], variable)) >= 2**31:
            runs.append([])
        runs[-1].append(variable)
    return [dict(zip(run, strides([sizes[v] for v in run]), strict=True)) for run in runs]


def pack(values: Array, scope: Iterable[int], sizes: Sequence[int]) -> Array:
    """The scope's joint value as one integer per word: from `[..., variable]` to `[..., word]`."""
    steps = [[word.get(v, 0) for v in range(len(sizes))] for word in words(scope, sizes)]
    return (values[..., None, :] * np.array(steps, np.int32)).sum(axis=-1, dtype=jnp.int32)


def freeze(scopes: Iterable[Scope]) -> tuple[tuple[str, ...], ...]:
    """Scopes in hashable form. A bare name is a scope of one variable."""
    return tuple((scope,) if isinstance(scope, str) else tuple(scope) for scope in scopes)
