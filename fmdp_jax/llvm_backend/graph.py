"""A jaxpr as a flat list of equations: calls are inlined and dead equations are removed.

This is the only module that knows JAX's own representation.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from fmdp_jax.llvm_backend.ir import KEY, Shape

# The parameter that holds the body of each primitive that only calls a jaxpr.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
IDENTITIES = {
    "copy",
    "device_put",
    "name",
    "optimization_barrier",
    "random_clone",
    "sharding_constraint",
    "stop_gradient",
}
DTYPES = {"bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float32"}
MAX_SIZE = 2**31 - 1


class UnsupportedError(ValueError):
    """The program uses a primitive or a dtype that the LLVM back end does not lower."""


@dataclasses.dataclass(eq=False, slots=True)
class Variable:
    shape: Shape
    dtype: np.dtype
    constant: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False, slots=True)
class Equation:
    """`parameters` are JAX's, with a `Graph` in place of each jaxpr."""

    primitive: str
    inputs: list[Variable]
    outputs: list[Variable]
    parameters: dict[str, Any]

    @property
    def subgraphs(self) -> list[Graph]:
        candidates = (*self.parameters.values(), *self.parameters.get("branches", ()))
        return [candidate for candidate in candidates if isinstance(candidate, Graph)]


@dataclasses.dataclass(eq=False)
class Graph:
    inputs: list[Variable]
    equations: list[Equation]
    outputs: list[Variable]

    def walk_equations(self) -> Iterator[Equation]:
        for equation in self.equations:
            yield equation
            for subgraph in equation.subgraphs:
                yield from subgraph.walk_equations()


def build_graph(traced: jax.stages.Traced) -> Graph:
    jaxpr = traced.lojax.jaxpr
    if jaxpr.effects:
        effects = ", ".join(sorted(type(effect).__name__ for effect in jaxpr.effects))
        raise UnsupportedError(f"the program has side effects ({effects})")
    return _convert_jaxpr(jaxpr)


def _convert_jaxpr(jaxpr: core.Jaxpr) -> Graph:
    inputs = [_create_variable(variable.aval) for variable in jaxpr.invars]
    equations: list[Equation] = []
    outputs = _inline_jaxpr(jaxpr, inputs, equations)
    live_variables, live_equations = set(outputs), []
    for equation in reversed(equations):
        if not live_variables.isdisjoint(equation.outputs):
            live_variables.update(equation.inputs)
            live_equations.append(equation)
    return Graph(inputs, live_equations[::-1], outputs)


def _inline_jaxpr(
    jaxpr: core.Jaxpr, operands: Sequence[Variable], equations: list[Equation]
) -> list[Variable]:
    """Append the equations of `jaxpr` to `equations`, and return its outputs."""
    variables = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, constant in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        variables[variable] = _create_variable(variable.aval, constant)

    def get_variable(atom: Any) -> Variable:
        is_literal = isinstance(atom, core.Literal)
        return _create_variable(atom.aval, atom.val) if is_literal else variables[atom]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive.name, list(map(get_variable, equation.invars))
        if primitive in CALLS:
            outputs = _inline_jaxpr(equation.params[CALLS[primitive]], inputs, equations)
        elif primitive in IDENTITIES:
            outputs = inputs
        else:
            outputs = [_create_variable(variable.aval) for variable in equation.outvars]
            parameters = _convert_parameters(primitive, equation.params)
            equations.append(Equation(primitive, inputs, outputs, parameters))
        variables.update(zip(equation.outvars, outputs, strict=True))
    return list(map(get_variable, jaxpr.outvars))


def _convert_parameters(primitive: str, parameters: dict[str, Any]) -> dict[str, Any]:
    converted = {
        name: _convert_jaxpr(value) if isinstance(value, core.Jaxpr) else value
        for name, value in parameters.items()
    }
    if primitive == "cond":
        converted["branches"] = list(map(_convert_jaxpr, parameters["branches"]))
    if primitive == "scan":
        constants, carries, _ = parameters["ft_in"].unpack()
        converted |= {"constant_count": len(constants), "carry_count": len(carries)}
    return converted


def _create_variable(aval: Any, constant: Any = None) -> Variable:
    name = str(getattr(aval, "dtype", aval))
    is_key = name == "key<fry>"
    if not is_key and name not in DTYPES:
        raise UnsupportedError(f"the dtype {name} is not supported")
    if math.prod(aval.shape) > MAX_SIZE:
        raise UnsupportedError(f"an array of shape {aval.shape} has over {MAX_SIZE:,} elements")
    if constant is not None and is_key:
        words = np.asarray(jax.random.key_data(constant), KEY)
        constant = np.asarray(words[..., 0] | words[..., 1] << 32)
    elif constant is not None:
        constant = np.asarray(constant, aval.dtype)
    return Variable(tuple(map(int, aval.shape)), KEY if is_key else np.dtype(aval.dtype), constant)
