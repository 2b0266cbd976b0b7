"""Imports against pyRDDLGym's simulator. For all 36 instances: python -m tests.rddl_agreement"""

import re
import warnings

import numpy as np

import fmdp_jax as fm
from experiments.competition import DOMAINS, INSTANCES
from fmdp_jax.formats.rddl.reader import rddl_paths


def theirs(name):
    return re.sub(r"\((.*)\)", lambda m: "___" + m[1].replace(", ", "__"), name)


def disagreement(domain, instance, steps):
    """Starts, rewards and certain moves must be equal, and chance moves within sampling error."""
    import pyRDDLGym

    model, random = fm.rddl_instance(domain, instance), np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):
        env = pyRDDLGym.make(*rddl_paths(domain, instance))
    network, names, seen = model.simulator, list(map(theirs, model.spec.names)), []
    for step in range(steps):
        if step % model.horizon == 0:
            state = env.reset(seed=step)[0]
            if [state[name] for name in names] != list(model.start[:, 1]):
                return "the start"
        values, action = (
            np.array([[int(state[name])] for name in names]),
            random.integers(model.spec.actions),
        )
        fluents = {
            theirs(name): True for name in model.actions[action].split(" + ") if name != "noop"
        }
        state, reward, *_ = env.step(fluents)
        expected, chances = network.outcome(values, np.array([action]))
        if not np.isclose(reward, expected[0]):
            return f"the reward at step {step}"
        seen.append((chances[:, 1, 0], [state[name] for name in names]))
    chances, outcomes = np.array(seen).swapaxes(0, 1)
    if (abs(outcomes - chances) == 1).any():
        return "an impossible move"
    for axis in (0, None):
        excess, spread = (
            (outcomes - chances).sum(axis),
            np.sqrt((chances * (1 - chances)).sum(axis)),
        )
        if np.any(abs(excess) > 4.5 * spread + 2):
            return "the chances"
    return None


if __name__ == "__main__":
    faults = {(d, i): disagreement(d, i, 600) for d in DOMAINS for i in INSTANCES}
    print({key: fault for key, fault in faults.items() if fault} or f"all {len(faults)} agree")
    raise SystemExit(any(faults.values()))
