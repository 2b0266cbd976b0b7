"""Frozen dataclasses that JAX can trace: numbers are data, structure is static."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field that shapes the compiled program. Its value must be hashable."""
    return dataclasses.field(metadata={"static": True}, **options)


def unprinted() -> Any:
    """A field too long to show when its owner is printed."""
    return dataclasses.field(repr=False)


@dataclass_transform(frozen_default=True, field_specifiers=(static, unprinted, dataclasses.field))
def pytree[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass whose fields, unless `static`, are traced and batched."""
    cls.__setstate__ = _unpickle  # type: ignore[attr-defined]
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


def _unpickle(self: Any, state: dict[str, Any]) -> None:
    # A class from a user's script reaches a cluster's workers by value, and so unregistered.
    if not jax.tree_util.is_tree_node(type(self)):
        jax.tree_util.register_dataclass(type(self))
    vars(self).update(state)


@pytree
class Capacity:
    """A static size that can grow without changing any result.

    Runs that differ only in capacities share one program, compiled for the largest.

    Attributes:
        usual: A smaller size that a sweep tries first. Runs that outgrow it start again.
    """

    size: int = static()
    usual: int | None = static(default=None)
