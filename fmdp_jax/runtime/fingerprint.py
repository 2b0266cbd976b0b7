"""A hash of a traced program, which is the same in every process and on every device."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from fmdp_jax.core.arrays import unwrap_key

ADDRESS = re.compile("0x[0-9a-f]+")


def hash_program(traced: jax.stages.Traced) -> str:
    """It changes with any operation or constant of the program."""
    hasher = hashlib.sha256()
    for part in _serialise(traced.lojax.jaxpr):
        hasher.update(part.encode() if isinstance(part, str) else part)
    return hasher.hexdigest()


def _serialise(node: Any) -> Iterator[str | bytes]:
    if hasattr(node, "eqns"):
        yield from _serialise_jaxpr(node)
    elif isinstance(node, list | tuple):
        yield f"[{len(node)}"
        for item in node:
            yield from _serialise(item)
    elif hasattr(node, "__array__") and not isinstance(node, type):
        array = np.asarray(unwrap_key(node))
        yield from (f"{array.dtype}{array.shape}", array.tobytes())
    else:
        yield ADDRESS.sub("", f"{node!r};")


def _serialise_jaxpr(jaxpr: Any) -> Iterator[str | bytes]:
    numbers: dict[Any, int] = {}

    def describe_variables(atoms: Any) -> list[Any]:
        return [
            (str(x.aval), x.val if hasattr(x, "val") else numbers.setdefault(x, len(numbers)))
            for x in atoms
        ]

    yield from _serialise([describe_variables([*jaxpr.constvars, *jaxpr.invars]), jaxpr.consts])
    for equation in jaxpr.eqns:
        variables = describe_variables([*equation.invars, *equation.outvars])
        yield from _serialise([equation.primitive.name, variables, sorted(equation.params.items())])
    yield from _serialise(describe_variables(jaxpr.outvars))
