"""A pytree as a list of numeric arrays, which is what compiled functions and checkpoints hold."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax

from fmdp_jax.core.arrays import is_key, unwrap_key


@dataclasses.dataclass(frozen=True)
class TreeLayout:
    """A tree's structure, and the generator of each leaf that is a random key."""

    structure: Any
    key_impls: tuple[Any, ...]

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        impls = (jax.random.key_impl(x) if is_key(x) else None for x in leaves)
        return cls(structure, tuple(impls))

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        return self.structure.unflatten(
            array if impl is None else jax.random.wrap_key_data(array, impl=impl)
            for array, impl in zip(arrays, self.key_impls, strict=True)
        )


def flatten_tree(tree: Any) -> list[Any]:
    return list(map(unwrap_key, jax.tree.leaves(tree)))
