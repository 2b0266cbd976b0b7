"""Ground RDDL expressions: folding constants, splitting sums, and tabulating.

A formula is a number, a fluent's name, or a `Node`. Truth is 1 or 0, and a random formula stands
for its chance of being true. Each Bernoulli draw occurs once in a formula, so the parts of one are
independent.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Node(NamedTuple):
    operation: str
    arguments: tuple[Any, ...]
    fluents: frozenset[str]
    random: bool


Formula = float | str | Node

# A reward term over more fluents than this is multiplied out, where it can be.
NARROW = 6


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": _fold(operator.add),
    "*": _fold(operator.mul),
    "/": np.divide,
    "and": _fold(operator.mul),
    "or": _fold(lambda a, b: a + b - a * b),
    "not": lambda a: 1 - a,
    # A branch that is never taken may be undefined.
    "if": lambda c, a, b: np.where(c == 1, a, np.where(c == 0, b, c * a + (1 - c) * b)),
    "<=>": lambda a, b: a * b + (1 - a) * (1 - b),
    "Bernoulli": lambda chance: np.where(
        abs(chance - 0.5) <= 0.5 + 1e-9, np.clip(chance, 0, 1), np.nan
    ),
    "==": np.equal,
    "~=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "min": _fold(np.minimum),
    "max": _fold(np.maximum),
    "pow": np.power,
    "ln": np.log,
    "sgn": np.sign,
    **{
        name: getattr(np, name)
        for name in ("abs", "exp", "sqrt", "floor", "ceil", "sin", "cos", "tan", "tanh")
    },
}
# The neutral and the absorbing value of operations that take any number of arguments.
UNITS = {"+": (0.0, None), "*": (1.0, 0.0), "and": (1.0, 0.0), "or": (0.0, 1.0)}
LOGICAL = ("and", "or", "not", "if", "<=>")


def fluents_of(formula: Formula) -> frozenset[str]:
    if isinstance(formula, Node):
        return formula.fluents
    return frozenset([formula] if isinstance(formula, str) else [])


def is_random(formula: Formula) -> bool:
    return isinstance(formula, Node) and formula.random


def combine(operation: str, *arguments: Formula) -> Formula:
    """Apply an operation, simplifying as far as constants allow."""
    if operation == "if" and isinstance(arguments[0], float):
        return arguments[1] if arguments[0] else arguments[2]
    if operation in UNITS:
        neutral, absorbing = UNITS[operation]
        flat = [
            part
            for x in arguments
            for part in (x.arguments if isinstance(x, Node) and x.operation == operation else [x])
        ]
        constant = float(OPERATIONS[operation](neutral, *(x for x in flat if isinstance(x, float))))
        arguments = tuple(x for x in flat if not isinstance(x, float))
        if constant == absorbing or not arguments:
            return constant
        arguments += (constant,) * (constant != neutral)
        if len(arguments) == 1:
            return arguments[0]
    random = any(map(is_random, arguments))
    if random and operation not in LOGICAL:
        raise ValueError(f"RDDL's {operation!r} of a random value is not supported")
    if all(isinstance(x, float) for x in arguments):
        with np.errstate(all="ignore"):
            value = float(OPERATIONS[operation](*arguments))
        if operation != "Bernoulli" or value in (0, 1):
            return value
    fluents = frozenset().union(*map(fluents_of, arguments))
    return Node(operation, arguments, fluents, random or operation == "Bernoulli")


def substitute(formula: Formula, values: Mapping[str, float]) -> Formula:
    if isinstance(formula, str):
        return values.get(formula, formula)
    if not isinstance(formula, Node) or formula.fluents.isdisjoint(values):
        return formula
    return combine(formula.operation, *(substitute(x, values) for x in formula.arguments))


def split(formula: Formula, operation: str) -> Iterator[Formula]:
    """The terms of a sum (`"+"`), or the clauses of a conjunction (`"and"`)."""
    if not isinstance(formula, Node):
        yield formula
        return
    kind, arguments = formula.operation, formula.arguments
    parts: Sequence[Formula] = arguments if kind == operation else ()
    if operation == "+" and not parts:
        sums = [x for x in arguments if isinstance(x, Node) and x.operation in ("+", "if")]
        wide = len(formula.fluents) > NARROW
        if kind == "*" and sums and (wide or fluents_of(sums[0]) == formula.fluents):
            others = list(arguments)
            others.remove(sums[0])
            terms = list(split(sums[0], "+"))
            parts = [combine("*", term, *others) for term in terms] if len(terms) > 1 else ()
        elif kind == "/" and isinstance(arguments[1], float) and arguments[1]:
            parts = [combine("*", arguments[0], 1 / arguments[1])]
        elif kind == "if" and wide:
            branches = [list(split(branch, "+")) for branch in arguments[1:]]
            if sum(map(len, branches)) > 2:
                yield from (combine("if", arguments[0], term, 0.0) for term in branches[0])
                yield from (combine("if", arguments[0], 0.0, term) for term in branches[1])
                return
    if not parts:
        yield formula
    for part in parts:
        yield from split(part, operation)


def evaluate(formula: Formula, values: Mapping[str, np.ndarray]) -> np.ndarray:
    if not isinstance(formula, Node):
        return np.asarray(values[formula] if isinstance(formula, str) else formula, float)
    with np.errstate(all="ignore"):
        result = OPERATIONS[formula.operation](*(evaluate(x, values) for x in formula.arguments))
    return np.asarray(result, float)


def tabulate(formula: Formula, title: str, most: int) -> tuple[list[str], np.ndarray]:
    """The fluents that matter, and a table with an axis for each."""
    scope = sorted(fluents_of(formula))
    if len(scope) > most:
        raise ValueError(f"{title} depends on {len(scope)} fluents at once; the limit is {most}")
    shape = (2,) * len(scope)
    axes = dict(zip(scope, np.indices(shape, sparse=True), strict=True))
    table = np.broadcast_to(evaluate(formula, axes), shape)
    if not math.isfinite(table.sum()):
        raise ValueError(f"{title} is undefined in some state, or has a chance outside 0 to 1")
    for axis in reversed(range(len(scope))):
        if np.array_equal(table.take(0, axis), table.take(1, axis)):
            table = table.take(0, axis)
            del scope[axis]
    return scope, table
