"""Compiles a JAX function of one run to a vector loop over many runs, through LLVM.

`docs/backends.md` describes the stages. This package imports nothing else of `fmdp_jax`.
"""

from fmdp_jax.llvm_backend.graph import UnsupportedError
from fmdp_jax.llvm_backend.program import Program

__all__ = ["Program", "UnsupportedError"]
