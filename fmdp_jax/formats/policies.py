"""Policies as `.npz` files. `docs/planning.md` describes the format."""

import dataclasses
from typing import Any

import jax
import numpy as np

from fmdp_jax.core.files import PathLike, read_arrays, write_arrays
from fmdp_jax.core.protocols import Environment, Learner, Policy
from fmdp_jax.formats.agent_state import MismatchError, read_state, write_state
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.planners.lookahead import Lookahead
from fmdp_jax.planners.policies import Blind, TablePolicy
from fmdp_jax.sweeps.agents import Agent
from fmdp_jax.sweeps.cells import make_cell

FORMAT = 1


def save_policy(path: PathLike, policy: Policy) -> None:
    arrays: dict[str, Any]
    if isinstance(policy, Blind):
        arrays = {"kind": "blind", "preferences": policy.preferences}
    elif isinstance(policy, TablePolicy):
        listed = {} if policy.listed is None else {"listed": policy.listed}
        arrays = {"kind": "table", "actions": policy.actions, **listed}
    elif isinstance(policy, Lookahead):
        found = policy.features()
        tests = np.full((len(found), max(map(len, found)), 2), -1)
        for row, feature in zip(tests, found, strict=True):
            row[: len(feature)] = np.reshape(feature, (-1, 2))
        arrays = {"kind": "lookahead", "tests": tests, "weights": list(found.values())}
        arrays |= {"discount": policy.discount, "samples": policy.samples}
    elif isinstance(policy, Agent):
        arrays = {"kind": "agent", "steps": policy.steps, **write_state(policy.state)}
    else:
        raise ValueError(f"a {type(policy).__name__} cannot be saved as a policy")
    if spec := getattr(policy, "spec", None):
        arrays["sizes"] = (*spec.sizes, spec.actions)
    write_arrays(path, arrays | {"format": FORMAT})


def load_policy(path: PathLike, env: Environment, learner: Learner | None = None) -> Policy:
    """A saved policy for `env`. A learned one also needs the `learner` that it was trained with."""
    arrays, spec = read_arrays(path), env.spec
    if not np.array_equal(arrays.get("format", 0), FORMAT) or "kind" not in arrays:
        raise ValueError(f"{path} is not a policy of format {FORMAT}")
    kind, sizes = arrays["kind"], (*spec.sizes, spec.actions)
    if kind == "blind" and len(arrays["preferences"]) == spec.actions:
        return Blind(arrays["preferences"])
    if not np.array_equal(arrays.get("sizes", ()), sizes):
        raise ValueError(f"{path} is a policy for other variables or actions than these")
    if kind == "table":
        return TablePolicy(arrays["actions"], spec, arrays.get("listed"))
    if kind == "lookahead":
        if not isinstance(env, FactoredMDP):
            raise ValueError(f"{path} looks ahead in a model, so it needs a FactoredMDP")
        features = [tuple((v, x) for v, x in row if v >= 0) for row in arrays["tests"].tolist()]
        policy = Lookahead.of(env, features, arrays["weights"], float(arrays["discount"]))
        return dataclasses.replace(policy, samples=int(arrays["samples"]))
    if learner is None:
        raise ValueError(f"{path} is a learned policy; give the learner that it was trained with")
    with jax.enable_x64(False):
        cell = make_cell(env, learner, int(arrays["steps"]))
        template = jax.eval_shape(lambda: cell.learner.init(spec))
        try:
            state = read_state(arrays, template)
        except MismatchError as error:
            message = f"{path} was trained with another learner, or other settings: {error}"
            raise ValueError(message) from None
    return Agent(state, cell.learner, int(arrays["steps"]), cell.given)
