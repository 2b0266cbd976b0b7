"""The 19-state random walk of Sutton and Barto: error over the first ten episodes, by α and λ."""

import jax.numpy as jnp
import numpy as np

import fmdp_jax as fm
from experiments.common import COLOURS, options, panels

TRUTH, EPISODES = np.arange(-9, 10) / 10, 10


@fm.pytree
class RandomWalk:
    spec, metric, draws = fm.Spec(("x",), (19,), 1), "error", 1

    def reset(self, noise):
        return jnp.int32(9), fm.TimeStep(jnp.array([9]))

    def step(self, x, action, noise):
        x += jnp.where(noise[0] < 0.5, -1, 1)
        return x, fm.TimeStep(x.clip(0, 18)[None], 1.0 * (x > 18) - (x < 0), (x < 0) | (x > 18))

    def score(self, errors):
        return {"error": errors}


@fm.pytree
class Early(fm.learners.PolicyEvaluation):
    """Notes the RMS error at the end of each of the first episodes."""

    def init(self, spec):
        return super().init(spec), jnp.float32(0), jnp.int32(0)

    def act(self, state, situation, noise):
        inner, action = super().act(state[0], situation, noise)
        return (inner, *state[1:]), action

    def update(self, state, transition, noise):
        inner, counts = (
            super().update(state[0], transition, noise),
            transition.last & (state[2] < EPISODES),
        )
        error = jnp.sqrt(jnp.mean((self.weights(inner, RandomWalk())["x",] - TRUTH) ** 2))
        return inner, state[1] + jnp.where(counts, error, 0), state[2] + counts

    def overflowed(self, state):
        return False

    def values(self, state):
        return state[1] / state[2]


def main(arguments=None):
    given = options(__doc__, arguments)
    grid = {
        "trace_decay": [0, 0.4, 0.8, 0.9, 0.95, 1.0],
        "learning_rate": np.linspace(0, 1, 21).round(2),
    }
    names = {"accumulating": "TD(λ)", "dutch": "true-online TD(λ)"}
    learners = {
        names[kind]: Early(discount=1.0, traces=kind, scopes=["x"], trace_cutoff=1e-6)
        for kind in names
    }
    results = fm.sweep(RandomWalk(), learners, max(given.seeds, 16), 2500, grid=grid, points=1)
    errors = results.final.error.mean("seed", skipna=False).squeeze()
    figure, both = panels(1, 2, sharey=True)
    for axes, name in zip(both, learners, strict=True):
        for decay, colour in zip(grid["trace_decay"], COLOURS, strict=False):
            curve = errors.sel(learner=name, trace_decay=decay)
            axes.plot(grid["learning_rate"], curve.clip(max=1), color=colour, label=f"λ = {decay}")
        axes.set(title=name, xlabel="α", ylim=(0.24, 0.56))
    both[0].set_ylabel("RMS error")
    figure.legend(handles=both[0].lines, loc="outside right upper", frameon=False)
    figure.savefig(given.out / "random-walk.png")
    return errors


if __name__ == "__main__":
    print(main().min("learning_rate").to_pandas())
