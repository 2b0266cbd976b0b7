"""The lowering rule of each supported primitive. Importing a module registers its rules."""

from fmdp_jax.llvm_backend.primitives import (
    control_flow,
    elementwise,
    indexing,
    random,
    reductions,
    shapes,
)

__all__ = ["control_flow", "elementwise", "indexing", "random", "reductions", "shapes"]
