"""The cells of a sweep: every environment with every learner at every grid point."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fmdp_jax.core.checks import check_count
from fmdp_jax.core.protocols import Environment, Learner, Spec

MAX_STEPS = 2**31 - 2**16
MAX_SEEDS = 1_000_000
MAX_CELLS = 100_000
MAX_LOGGED = 2**26
AXES = ("env", "learner", "seed", "step")

Label = str | int | float


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """An environment and a learner as the user gave them."""

    env: Any
    learner: Any

    # By identity, so that agents of one experiment share the programs that take them.
    def __hash__(self) -> int:
        return hash((id(self.env), id(self.learner)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Given) and self.env is other.env and self.learner is other.learner


class Cell(NamedTuple):
    """A checked environment and a learner that is prepared for it."""

    env: Environment
    learner: Learner
    spec: Spec
    given: Given


def labelled(things: Any) -> dict[Label, Any]:
    """A mapping as it is; one object, or a list of them, under class names."""
    if isinstance(things, Mapping):
        return {_plain(label): thing for label, thing in things.items()}
    things = things if isinstance(things, list | tuple) else [things]
    named: dict[Label, Any] = {type(thing).__name__: thing for thing in things}
    if len(named) < len(things):
        raise ValueError("two of these are of one class; pass a dict that names them")
    return named


def grid_axes(grid: Mapping[str, Sequence[Any]], owners: Sequence[Any]) -> dict[str, list[Label]]:
    known = sorted({name for owner in owners for name in settings_of(owner)} - set(AXES))
    axes = {name: [_plain(value) for value in values] for name, values in grid.items()}
    for name, values in axes.items():
        if name not in known:
            raise ValueError(f"nothing here has a setting {name!r}; there are {', '.join(known)}")
        if not values or len(set(values)) < len(values):
            raise ValueError(f"{name} needs one or more distinct values, not {values}")
    return axes


def make_cells(
    envs: Sequence[Environment],
    learners: Sequence[Learner],
    grid: Mapping[str, Sequence[Label]],
    steps: int,
) -> list[Cell]:
    """In row-major order. A setting goes to the learners if any has it, else to the envs."""
    for_learners = {name for learner in learners for name in settings_of(learner)}
    cells = []
    for env, learner, *values in itertools.product(envs, learners, *grid.values()):
        point: dict[str, Any] = dict(zip(grid, values, strict=True))
        env = with_settings(env, {name: point[name] for name in point if name not in for_learners})
        cells.append(make_cell(env, with_settings(learner, point), steps))
    return cells


def make_cell(env: Any, learner: Any, steps: int) -> Cell:
    for owner, members in ((env, ("reset", "step")), (learner, ("init", "act", "update"))):
        if isinstance(owner, type):
            raise ValueError(f"pass an instance, {owner.__name__}(), not the class")
        if missing := [member for member in members if not hasattr(owner, member)]:
            raise ValueError(f"{type(owner).__name__} has no {missing[0]} method")
        if not dataclasses.is_dataclass(owner):
            raise ValueError(f"decorate {type(owner).__name__} with fmdp_jax.pytree")
    if hasattr(env, "check"):
        env.check()
    prepared = learner.prepare(env, steps) if hasattr(learner, "prepare") else learner
    return Cell(getattr(env, "simulator", env), prepared, env.spec, Given(env, learner))


def seed_list(seeds: int | Sequence[int]) -> list[int]:
    if np.ndim(seeds) == 0:
        check_count("seeds", seeds, 1, MAX_SEEDS)
        return list(range(seeds))  # type: ignore[arg-type]
    check_count("the number of seeds", len(seeds), 1, MAX_SEEDS)  # type: ignore[arg-type]
    check_count("a seed", seeds, 0, 2**31 - 1)
    listed: list[int] = np.asarray(seeds).tolist()
    if len(set(listed)) < len(listed):
        raise ValueError("seeds must be distinct")
    return listed


def logged_steps(points: int | Sequence[int], steps: int) -> list[int]:
    """The steps that close a window. One window always opens the last tenth of the run."""
    check_count("steps", steps, 1, MAX_STEPS)
    check_count("points", points, 1, steps if np.ndim(points) else 1_000_000)
    if isinstance(points, int | np.integer):
        points = [-(-steps * (k + 1) // points) for k in range(points)]
    return sorted({*map(int, points), last_tenth(steps), steps} - {0})


def last_tenth(steps: int) -> int:
    """How many steps come before the last tenth of a run."""
    return steps - max(steps // 10, 1)


def settings_of(owner: Any) -> list[str]:
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return [field.name for field in fields if not field.name.startswith("_")]


def with_settings(owner: Any, point: Mapping[str, Label]) -> Any:
    changes = {name: point[name] for name in settings_of(owner) if name in point}
    return dataclasses.replace(owner, **changes) if changes else owner


def _plain(label: Any) -> Label:
    label = label.item() if isinstance(label, np.generic) else label
    if not isinstance(label, str | int | float):
        raise ValueError(f"labels and grid values are numbers or strings, not {label!r}")
    return label
