"""What the names on a command line stand for."""

import contextlib
import dataclasses
import importlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fmdp_jax as fm
from fmdp_jax.core.extras import require
from fmdp_jax.formats.arrays import read_npz

SYSADMIN_SIZE, DEMO_SIZES = 10, "1620,50000,2654208"
WALLS = ("reflexive", "absorptive")
REFERENCE = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)")
LEARNERS: dict[str, tuple[str, dict[str, Any]]] = {
    "sarsa": ("Sarsa", {}),
    "v-table": ("VTable", {}),
    "factored-td": ("FactoredTD", {}),
    "factored-sarsa": ("FactoredSarsa", {}),
    "q-learning": ("QLearning", {}),
    "expected-sarsa": ("ExpectedSarsa", {}),
    "true-online": ("TrueOnlineSarsa", {}),
    "random": ("PolicyEvaluation", {}),
    **{f"z-{p}": ("ZLearning", {"policy": p}) for p in ("passive", "random", "egreedy", "greedy")},
}


def learner(name: str) -> Any:
    if name in LEARNERS:
        return getattr(fm.learners, LEARNERS[name][0])(**LEARNERS[name][1])
    if REFERENCE.fullmatch(name):
        return imported(name)
    raise ValueError(
        f"unknown learner {name!r}; choose from {', '.join(LEARNERS)} or module:object"
    )


def defaults(env: Any) -> tuple[str, int]:
    """The learners and the number of steps that suit an environment."""
    if isinstance(env, fm.envs.LinearEnv):
        return "z-passive,z-random,z-egreedy,z-greedy", 500_000
    if isinstance(env, fm.envs.NewTies):
        return "sarsa,v-table,factored-td,factored-sarsa", 20_000
    if hasattr(env, "structure") and not hasattr(env, "scopes"):
        return "q-learning,factored-sarsa,factored-td", 20_000
    return "sarsa,q-learning", 200_000


def environments(
    words: Sequence[str],
    sizes: str | None,
    preset: str,
    home: bool,
    topology: str,
    layout: str | None,
    **map_options: Any,
) -> dict[Any, Any]:
    name = words[0] if len(words) == 1 else None
    if name == "new-ties":
        counts = fm.envs.NewTies.sizes if sizes == "all" else _sizes(sizes or DEMO_SIZES)
        return {size: fm.envs.NewTies.of_size(size, preset, home=home) for size in counts}
    if name == "sysadmin":
        counts = _sizes(sizes or str(SYSADMIN_SIZE))
        return {size: fm.envs.sysadmin(size, topology, capacity=max(counts)) for size in counts}
    if sizes is not None:
        raise ValueError("--sizes applies only to new-ties and sysadmin")
    is_map = name and (
        name == "inertia-grid" or (Path(name).is_file() and not name.endswith((".npz", ".rddl")))
    )
    found = grid(words[0], **map_options) if is_map else model(words, None, topology, layout)
    named = found if isinstance(found, dict) else {Path(words[-1]).name: found}
    return {
        label: fm.envs.LinearEnv.of(env) if isinstance(env, fm.Grid | fm.LinearMDP) else env
        for label, env in named.items()
    }


def model(words: Sequence[str], size: int | None, topology: str, layout: str | None) -> Any:
    name, (prefix, _, rest) = words[0], words[0].partition(":")
    if len(words) > 2 or (len(words) == 2) != name.lower().endswith(".rddl"):
        raise ValueError("name one problem, or two RDDL files: the domain, then the instance")
    if name == "sysadmin":
        return fm.envs.sysadmin(SYSADMIN_SIZE if size is None else size, topology)
    if size is not None:
        raise ValueError("--size applies only to sysadmin")
    if len(words) == 2:
        return fm.read_rddl(*words)
    if prefix == "rddl":
        if rest.count(":") != 1:
            raise ValueError("write rddl:NAME:INSTANCE, such as rddl:SysAdmin_MDP_ippc2011:1")
        return fm.rddl_instance(*rest.split(":"))
    if prefix == "gym":
        entry = getattr(require("gymnasium", "gym").registry.get(rest), "entry_point", "")
        if "toy_text" not in str(entry) and rest in require("gymnax", "gym").registered_envs:
            return fm.from_gymnax(rest)
        return fm.from_gymnasium(rest)
    if name.endswith(".npz"):
        return read_npz(name, layout)
    if REFERENCE.fullmatch(name):
        return imported(name)
    raise ValueError(f"{name!r} is no file or problem that this command takes; see --help")


def grid(name: str, goals: Sequence[str] | None, walls: str, **options: Any) -> fm.Grid:
    if walls not in WALLS:
        raise ValueError(f"--walls is {' or '.join(WALLS)}, not {walls!r}")
    cells = []
    for goal in goals or ():
        if not (match := re.fullmatch(r"\s*(-?\d+)\s*,\s*(-?\d+)\s*", goal)):
            raise ValueError(f"--goal takes X,Y, not {goal!r}")
        cells.append((int(match[1]), int(match[2])))
    options |= {"goals": cells, "absorptive": walls == "absorptive"}
    found = fm.default_map(**options) if name == "inertia-grid" else fm.read_map(name, **options)
    if not found.goals.any():
        raise ValueError(f"{name} has no goal; draw a G in a plain map, or give --goal X,Y")
    return found


def grid_of_settings(settings: Sequence[str]) -> dict[str, list[Any]]:
    axes = {}
    for setting in settings:
        name, equals, values = setting.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or name in axes:
            raise ValueError(f"--set takes NAME=V1,V2, once for each name, not {setting!r}")
        axes[name] = list(map(_value, listed(values)))
    return axes


def listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def imported(reference: str) -> Any:
    """`module:object`, looked for in the working folder too. A class or a function is called."""
    module, name = reference.split(":")
    sys.path.append(str(Path.cwd()))
    found = getattr(importlib.import_module(module), name, None)
    if found is None:
        raise ValueError(f"{module} has no {name}")
    is_instance = dataclasses.is_dataclass(found) and not isinstance(found, type)
    return found() if callable(found) and not is_instance else found


def _sizes(text: str) -> list[int]:
    sizes = list(map(_value, listed(text)))
    if not sizes or not all(type(size) is int for size in sizes):
        raise ValueError(f"--sizes takes whole numbers with commas between, not {text!r}")
    return sizes


def _value(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return {"true": True, "false": False}.get(text.lower(), text)
