"""New Ties, Figure 3: learning curves at every size, and the scores after a fifth of the steps."""

import numpy as np

import fmdp_jax as fm
from experiments.common import COLOURS, options, panels, paper_learners


def main(arguments=None):
    given = options(__doc__, arguments)
    sizes, steps = (
        (fm.envs.NewTies.sizes[::10], 400) if given.quick else (fm.envs.NewTies.sizes, 100_000)
    )
    envs = {size: fm.envs.NewTies.of_size(size) for size in sizes}
    learners = paper_learners() | {"factored SARSA": fm.learners.FactoredSarsa()}
    out = given.out / f"figure3-{steps}"
    results = fm.sweep(envs, learners, given.seeds, steps, points=400, out=out)
    results.plot().savefig(given.out / "figure3-curves.png")

    fifth = results.curves.sel(step=slice(0.18 * steps + 1, 0.2 * steps)).mean("step")
    figure, (above, below) = panels(2, 1, sharex=True)
    figure.set_figwidth(11)
    for index, (name, colour) in enumerate(zip(learners, COLOURS, strict=False)):
        scores, places = fifth.energy_in_range.sel(learner=name), np.arange(len(sizes))
        spread = scores.std("seed")
        above.bar(
            places + 0.2 * index - 0.3,
            scores.mean("seed"),
            0.2,
            yerr=spread,
            color=colour,
            label=name,
        )
        below.plot(
            places,
            results.steps_to(0.9).sel(learner=name).median("seed"),
            marker="osD^"[index],
            color=colour,
        )
    above.set_ylabel(f"in range at step {steps // 5:,}\n(mean and s.d.)")
    below.set(ylabel="median steps to 0.9", xlabel="states", ylim=0)
    below.set_xticks(range(len(sizes)), [f"{size:,}" for size in sizes])
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(given.out / "figure3-bars.png")
    table = results.table(fifth[["energy_in_range", "time_in_range"]].mean("seed"))
    return table.assign(
        median_steps=results.summary().median_steps, at_the_end=results.summary().final_mean
    )


if __name__ == "__main__":
    print(main().to_string())
