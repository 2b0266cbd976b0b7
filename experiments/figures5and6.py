"""Z-learning, Figures 5 and 6: Eq. 10's error with each kind of wall; and the map itself."""

import fmdp_jax as fm
from experiments.common import options


def main(arguments=None):
    given = options(__doc__, arguments)
    grids = {
        "Figure 5: absorptive": fm.default_map(absorptive=True),
        "Figure 6: reflexive": fm.default_map(),
    }
    fm.draw_map(fm.solve(fm.default_map())).savefig(given.out / "map.png")
    envs = {name: fm.envs.LinearEnv.of(grid) for name, grid in grids.items()}
    learners = {
        policy: fm.learners.ZLearning(policy) for policy in ("passive", "random", "egreedy")
    }
    steps = 2000 if given.quick else 1_000_000
    rates = [10_000] if given.quick else [2500, 5000, 10_000, 20_000, 40_000]
    tuned = fm.tune(
        envs, learners, 1, steps, grid={"c": rates}, tuning_seeds=2 if given.quick else 16
    )
    chosen = {
        f"{name}, c = {s['c']:,}": fm.learners.ZLearning(name, **s)
        for name, s in tuned.settings.items()
    }
    results = fm.sweep(
        envs, chosen | {"greedy": fm.learners.ZLearning()}, given.seeds, steps, points=500
    )
    figure = results.plot()
    figure.axes[0].set_ylim(2e-3, 1.5)
    figure.savefig(given.out / "figures5and6.png")
    return results


if __name__ == "__main__":
    print(main())
