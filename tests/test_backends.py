"""The choice of back end, and the agreement of the two."""

import dataclasses
import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import fmdp_jax as fm
from benchmarks.custom_pairs import PAIRS
from fmdp_jax.cli.app import app
from fmdp_jax.core.protocols import on_device
from fmdp_jax.llvm_backend import Program
from fmdp_jax.runtime.rollout import start_run, step_run
from tests.toys import Corridor, forest, quiet_sweep

L = fm.learners


@pytest.fixture(autouse=True)
def use_default_backend(monkeypatch):
    monkeypatch.delenv("FMDP_BACKEND", raising=False)


@fm.pytree
class GammaRewards(Corridor):
    """Uses a primitive that only XLA has."""

    def step(self, x, action, key):
        return x, fm.TimeStep(x[None], jax.lax.lgamma(4 + 0 * self.prize))


@fm.pytree
class NoiseRewards(Corridor):
    def step(self, x, action, key):
        return x, fm.TimeStep(x[None], jax.random.uniform(jax.random.split(key)[1]))


def test_a_cell_that_llvm_cannot_run_falls_back_and_says_why(tmp_path, caplog):
    envs = {"plain": Corridor(), "gamma": GammaRewards()}
    with caplog.at_level(logging.INFO, "fmdp_jax"):
        results = quiet_sweep(envs, L.Sarsa(), 2, 6, out=tmp_path)
    assert "Sarsa in GammaRewards: the primitive lgamma" in caplog.text
    assert results.backend == fm.load(tmp_path).backend == "mixed"
    assert [cell["backend"] for cell in results.configuration.cells] == ["llvm", "xla"]
    np.testing.assert_allclose(results.curves.reward.sel(env="gamma"), np.log(6), 1e-5)
    assert results.agent(env="gamma").weights["x",][0] > 0
    assert fm.simulate(GammaRewards(), horizon=2).mean == pytest.approx(2 * np.log(6))


@pytest.mark.parametrize(
    "call",
    [
        lambda env, **options: quiet_sweep(env, L.Sarsa(), 2, 6, **options),
        lambda env, **options: fm.train(env, L.Sarsa(), 6, **options),
        lambda env, **options: fm.simulate(env, horizon=2, **options),
    ],
)
def test_a_requested_backend_runs_or_raises(call):
    with pytest.raises(ValueError, match=r"LLVM back end cannot run.*lgamma"):
        call(GammaRewards(), backend="llvm")
    with pytest.raises(ValueError, match="backend must be auto, llvm or xla, not 'gpu'"):
        call(Corridor(), backend="gpu")


def test_the_environment_variable_replaces_only_auto(monkeypatch):
    monkeypatch.setenv("FMDP_BACKEND", "xla")
    backends = [
        quiet_sweep(Corridor(), L.Sarsa(), 2, 6, backend=x).backend for x in ("auto", "llvm")
    ]
    assert backends == ["xla", "llvm"]


def test_a_directory_never_mixes_backends(tmp_path):
    command = ["compare", "sysadmin", "--sizes", "2", "--learners", "sarsa", "--steps", "9"]
    command += ["--seeds", "2", "--json", "--out", str(tmp_path)]
    assert json.loads(CliRunner().invoke(app, command).stdout)["backend"] == "llvm"
    refusal = CliRunner().invoke(app, [*command, "--backend", "xla"])
    assert refusal.exit_code == 2 and "backend: llvm there, xla here" in refusal.stderr


@pytest.mark.parametrize(
    ("env", "learner"),
    [
        (NoiseRewards(), L.Sarsa()),
        (fm.envs.sysadmin(4, horizon=7), L.PolicyEvaluation()),
        (fm.envs.NewTies.of_size(1620), L.QLearning(epsilon=1.0)),
    ],
)
def test_both_backends_draw_the_same_random_numbers(env, learner):
    """These runs do not depend on what is learned, so rounding cannot part them."""
    sweeps = [quiet_sweep(env, learner, 9, 200, backend=name) for name in ("llvm", "xla")]
    np.testing.assert_allclose(*(results.curves.reward for results in sweeps), 1e-6, 1e-7)
    returns = [fm.simulate(env, None, 40, 5, 30, backend=name).returns for name in ("llvm", "xla")]
    np.testing.assert_allclose(*returns, 1e-5)
    assert np.ptp(returns[0]) > 0


@pytest.mark.parametrize("learner", [L.Sarsa, L.TrueOnlineSarsa, L.VTable, L.FactoredTD])
def test_both_backends_learn_the_same_weights_from_random_play(learner):
    env = fm.envs.NewTies.of_size(11_520)
    agents = [fm.train(env, learner(0.1, epsilon=1.0), 1500, backend=x) for x in ("llvm", "xla")]
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, 1e-3, 1e-5), *(x.state for x in agents))


@pytest.mark.parametrize("name", PAIRS)
def test_code_written_with_keys_runs_on_llvm_as_on_xla(name):
    sweeps = [quiet_sweep(*PAIRS[name], 16, 30, backend=backend) for backend in ("auto", "xla")]
    assert sweeps[0].backend == "llvm"
    is_close = np.isclose(*(results.curves[results.metric] for results in sweeps), 1e-4)
    # Rounding may break a tie differently, and so part a run.
    assert is_close.all(axis=-1).mean() > 0.8


def test_a_run_is_the_same_at_every_lane_count(monkeypatch, clear_programs):
    curves = []
    for lane_count, seeds in ((1, [11]), (4, [3, 11]), (8, range(12)), (16, range(11, 50))):
        monkeypatch.setattr(Program, "choose_lane_count", lambda *_, count=lane_count: count)
        results = quiet_sweep(fm.envs.NewTies.of_size(50_000), L.VTable(), seeds, 3000, workers=1)
        curves.append(results.curves.reward.sel(seed=11))
        clear_programs()
    np.testing.assert_array_equal(curves, [curves[0]] * 4)


@pytest.mark.parametrize("backend", ["llvm", "xla"])
def test_an_observation_out_of_range_leaves_other_runs_alone(backend):
    @fm.pytree
    class Bandit(Corridor):
        offset: int = 0
        spec = fm.Spec(("x",), (40,), 2)

        def step(self, x, action, key):
            return (x + 1) % 40, fm.TimeStep(
                x[None] + self.offset, action - jax.random.uniform(key)
            )

    options = {"seeds": 2, "steps": 400, "workers": 1, "backend": backend}
    among = quiet_sweep(Bandit(), L.Sarsa(), grid={"offset": [40, 0, -80]}, **options)
    alone = quiet_sweep(Bandit(), L.Sarsa(), **options)
    assert among.curves.sel(offset=0, drop=True).equals(alone.curves)


def test_gradients_pass_through_a_built_in_learner():
    env = on_device(forest(0.9))
    prepared = L.Sarsa(epsilon=1.0, trace_decay=0.1).prepare(env, 20)

    @jax.jit
    def sum_weights(learning_rate):
        learner = dataclasses.replace(prepared, learning_rate=learning_rate)
        run = start_run(env, learner, env.spec, 0)
        run, _ = jax.lax.scan(lambda x, i: step_run(env, learner, 0, x, i), run, jnp.arange(1, 21))
        return run.learner_state.estimate.trace.flush().table.values.sum()

    difference = float(sum_weights(0.31) - sum_weights(0.29)) / 0.02
    assert (
        float(jax.grad(sum_weights)(0.3)) == pytest.approx(difference, rel=1e-2) and difference > 1
    )
