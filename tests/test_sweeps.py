import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from jax.extend.random import threefry_2x32

import fmdp_jax as fm
from fmdp_jax.core.noise import Stream, draw_noise, draw_uniforms
from fmdp_jax.sweeps.batching import batches
from fmdp_jax.sweeps.cells import make_cell
from fmdp_jax.sweeps.program import build_program
from tests.toys import Corridor, forest, quiet_sweep

L, Ties = fm.learners, fm.envs.NewTies


def test_the_noise_is_threefry_of_seed_stream_and_step():
    key, counter = np.uint32([7, 0x03707344]), np.uint32([0x243F6A88, Stream.ACT])
    expected = threefry_2x32(key, counter)
    noise = draw_noise(None, key[1], Stream.ACT, counter[0], episode=7)
    assert list(jax.random.key_data(noise)) == list(expected)
    assert draw_uniforms(3, key[1], Stream.ACT, counter[0], 7)[0] == (expected[0] >> 8) / 2**24


@pytest.mark.parametrize("learner", [L.FactoredTD(), L.Sarsa(), L.VTable()])
def test_a_seed_is_the_same_alone_in_a_batch_and_padded(learner):
    small, large = Ties.of_size(1620), Ties.of_size(11_520)
    alone = quiet_sweep(small, learner, [5], 3000)
    among = quiet_sweep({"small": small, "large": large}, learner, 512, 3000)
    np.testing.assert_array_equal(alone.curves.reward[0, 0, 0], among.curves.reward[0, 0, 5])
    assert not np.array_equal(*among.curves.reward[0, 0, :2])


@pytest.mark.parametrize("learner", [L.FactoredTD(), L.FactoredSarsa(), L.QLearning()])
def test_sysadmin_sizes_share_a_program_and_padding_changes_nothing(learner, count_programs):
    padded = quiet_sweep({n: fm.envs.sysadmin(n, capacity=7) for n in (3, 5, 7)}, learner, 2, 1000)
    assert count_programs() == 1
    plain = quiet_sweep(fm.envs.sysadmin(5), learner, 2, 1000)
    np.testing.assert_array_equal(plain.curves.reward[0], padded.curves.reward[1])


def test_a_grid_compiles_once_and_equals_separate_sweeps(count_programs):
    grid = {"learning_rate": [0.1, 0.5], "discount": [0.5, 0.9], "trace_decay": [0, 0.9]}
    results = quiet_sweep(forest(0.9), L.Sarsa(epsilon=0.2), 3, 500, grid=grid)
    assert count_programs() == 1
    single = quiet_sweep(forest(0.9), L.Sarsa(0.5, 0.5, 0.9, 0.2), 3, 500)
    point = {"learning_rate": 0.5, "discount": 0.5, "trace_decay": 0.9}
    np.testing.assert_array_equal(results.curves.reward.sel(point), single.curves.reward)
    np.testing.assert_array_equal(
        results.agent(1, **point).weights["state",], single.agent(1).weights["state",]
    )


@fm.pytree
class Recorder:
    """Counts the transitions that it sees."""

    unused: float = 0.0

    def init(self, spec):
        return jnp.zeros((4, 4), int)

    def act(self, seen, situation, key):
        return seen, 0

    def update(self, seen, step, key):
        return seen.at[step.observation[0], step.next_observation[0]].add(1)


def test_the_last_observation_is_the_one_before_the_reset():
    np.testing.assert_array_equal(fm.train(Corridor(), Recorder(), 6).state, 2 * np.eye(4, k=1))


def test_episode_returns_have_no_gaps():
    results = quiet_sweep(Corridor(2.0), L.Sarsa(), 1, 10)
    assert results.curves.episode_return.values.ravel().tolist() == [2] * 10
    assert results.curves.reward.values.ravel().tolist() == [0, 0, 2] * 3 + [0]


def test_a_stuck_agent_loses_the_credit_for_its_last_episode():
    @fm.pytree
    class Trap(Corridor):
        def step(self, x, action, key):
            lucky = jax.random.uniform(key) < 0.9
            return x + ~lucky, fm.TimeStep(0 * x[None], -1.0, terminated=lucky & (x == 0))

    assert (quiet_sweep(Trap(), L.Sarsa(), 4, 1000).final.episode_return < -800).all()


@pytest.fixture(scope="module")
def mixed():
    learners = {"=1+1 $x_$ | 100%": L.Sarsa(epsilon=0.5), "_wild": L.Sarsa(50.0, epsilon=0.5)}
    return quiet_sweep(forest(0.9), learners, 6, 1000, grid={"trace_decay": [0.0, 0.5]})


def test_diverged_runs_and_runs_that_never_arrive_are_counted(mixed):
    summary = mixed.summary(threshold=99)
    assert summary.diverged.tolist() == [0, 0, 6, 6] and summary.seeds.tolist() == [6] * 4
    assert summary.never.tolist() == [6] * 4 and np.isinf(summary.median_steps).all()
    curve = mixed.curves.reward[0, 0, 0, 0]
    assert mixed.steps_to(1)[0, 0, 0, 0] == curve.step[curve.values >= 1][0]
    assert mixed.final.reward[0, 0, 0, 0] == pytest.approx(curve[-10:].mean().item())
    paired = (mixed.final.reward[0, 1] - mixed.final.reward[0, 0]).mean("seed")
    np.testing.assert_allclose(mixed.difference(*mixed.axes["learner"][::-1]).estimate, paired)


def test_a_report_keeps_labels_as_text(mixed, tmp_path):
    names = {path.name for path in fm.report(mixed, tmp_path, image_format="pdf", baseline="_wild")}
    assert {"curves.pdf", "bars.pdf", "sensitivity-trace_decay.pdf", "differences.csv"} < names
    curves = pd.read_csv(tmp_path / "curves.csv")
    assert len(curves) == 4 * 6 * 100 and curves.learner[0] == "'=1+1 $x_$ | 100%"
    assert r"\$x\_\$ \| 100%" in (tmp_path / "summary.md").read_text()
    assert r"\$x\_\$ | 100\%" in (tmp_path / "summary.tex").read_text()
    assert "6 diverged" in mixed.plot().axes[0].get_legend().texts[1].get_text()


def test_tuning_selects_on_other_seeds():
    grid = {"learning_rate": [0.0, 0.1, 50.0]}
    tuned = fm.tune(
        forest(0.9), L.QLearning(epsilon=0.1), 4, 3000, grid=grid, tuning_seeds=4, progress=False
    )
    assert tuned.settings == {"QLearning": {"learning_rate": 0.1}}
    assert not set(tuned.search.curves.seed.values) & set(tuned.results.curves.seed.values)


@pytest.mark.parametrize("count", [10, 30, 100])
@pytest.mark.parametrize("source", [scipy.stats.norm(), scipy.stats.expon(), scipy.stats.uniform()])
def test_intervals_reach_their_coverage(count, source):
    samples = source.rvs((count, 2000), random_state=0)
    middle = source.ppf(np.linspace(0.25, 0.75, 2001)).mean()
    for statistic, truth in (("mean", source.mean()), ("iqm", middle)):
        _, low, high = fm.interval(samples, statistic)
        assert 0.93 <= np.mean((low <= truth) & (truth <= high)) <= 0.985


def test_a_very_large_sample_gets_students_interval():
    samples = np.random.default_rng(0).exponential(size=20_000)
    expected = scipy.stats.ttest_1samp(samples, 0).confidence_interval()
    np.testing.assert_allclose(fm.interval(samples)[1:], expected)


def test_the_statistics_are_the_usual_ones():
    samples = np.random.default_rng(0).exponential(size=(20, 3))
    np.testing.assert_allclose(
        fm.interval(samples, "iqm").estimate, scipy.stats.trim_mean(samples, 0.25)
    )
    assert fm.interval([3.0]).estimate == 3 and np.isnan(fm.interval([3.0]).low)
    assert np.isnan(fm.interval([1, 2, 3, np.inf], "iqm")).all()


def test_a_memory_budget_changes_the_chunks_and_not_the_results():
    arguments = Ties.of_size(6480), L.Sarsa(), 5, 4000
    assert quiet_sweep(*arguments, memory=2**19).curves.equals(quiet_sweep(*arguments).curves)
    with pytest.raises(ValueError, match="budget"):
        quiet_sweep(*arguments, memory=1000)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seeds": 0}, "seeds"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"steps": 2**31}, "steps"),
        ({"seeds": 10**6, "steps": 10**6, "points": 10**6}, "points"),
        ({"grid": {"rate": [1]}}, "'rate'"),
    ],
)
def test_bad_sweeps_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        quiet_sweep(Corridor(), L.Sarsa(), **{"seeds": 1, "steps": 1} | options)


def test_several_devices_give_the_same_results(tmp_path):
    script = (
        "import fmdp_jax as fm, jax; assert jax.device_count() == 4;"
        "fm.sweep(fm.envs.NewTies.of_size(1620), fm.learners.FactoredTD(), 37, 1000, out='.',"
        "backend='xla')"
    )
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)
    assert fm.load(tmp_path).curves.equals(
        quiet_sweep(Ties.of_size(1620), L.FactoredTD(), 37, 1000, backend="xla").curves
    )


def test_everything_lowers_for_cuda_with_no_callback():
    grid, ring = fm.default_map(), fm.envs.sysadmin(3)
    linear, endless = (
        fm.envs.LinearEnv.of(grid),
        dataclasses.replace(grid, goals=~grid.free & grid.free),
    )
    pairs = [(Ties(), getattr(L, name)()) for name in L.__all__ if name != "ZLearning"]
    pairs += [
        (linear, L.ZLearning(policy)) for policy in ("passive", "random", "egreedy", "greedy")
    ]
    pairs += [
        (ring, L.FactoredTD()),
        (forest(0.9), L.Sarsa()),
        (fm.from_gymnax("MountainCar-v0"), L.Sarsa()),
    ]
    policy = dataclasses.replace(fm.plan(ring, "fvi").policy, samples=2)
    jobs = [
        *((fm.solve, (problem,)) for problem in (grid, grid.to_mdp())),
        (lambda p: fm.solve(p, horizon=3), (grid,)),
        (lambda p: fm.solve(p, average=True), (endless,)),
        (jax.grad(lambda q: fm.solve(dataclasses.replace(grid, cost=q)).v[0, 0, 4]), (1.0,)),
        *(
            (solver, (m,))
            for solver in (fm.value_iteration, fm.policy_iteration)
            for m in (ring, forest(0.9))
        ),
        (fm.evaluate, (ring.replace(horizon=3), policy)),
    ]
    for env, learner in pairs:
        (batch,) = batches([make_cell(env, learner, 1000)])
        build_program(batch.signature).advance.traced.lower(lowering_platforms=("cuda",))
    for function, arguments in jobs:
        text = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()
        assert "custom_call @xla" not in text
