"""New Ties, Figure 2: the energy of one run of each learner, above its learning curve."""

import numpy as np

import fmdp_jax as fm
from experiments.common import COLOURS, options, panels, paper_learners


def main(arguments=None):
    given, learners = options(__doc__, arguments, seeds=1), paper_learners()
    steps, window = (400, 20) if given.quick else (10_000, 200)
    results = fm.sweep(fm.envs.NewTies(), learners, 1, steps, points=steps)
    figure, axes = panels(2, 3, sharex=True, sharey="row")
    for (above, below), name, colour in zip(axes.T, learners, COLOURS, strict=False):
        run = results.curves.sel(learner=name).squeeze()
        above.axhspan(0.2, 0.8, color="0.9")
        above.plot(run.step, run.energy, color=colour, linewidth=0.2)
        above.set_title(name)
        smooth = np.convolve(run.energy_in_range, np.ones(window) / window, "valid")
        below.plot(run.step[window - 1 :], smooth, color=colour)
        below.set_xlabel("steps")
    axes[0, 0].set_ylabel("energy (seed 0)")
    axes[1, 0].set_ylabel(f"in range, last {window} steps")
    figure.savefig(given.out / "figure2.png")
    return results


if __name__ == "__main__":
    print(main())
