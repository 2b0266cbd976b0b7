import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fmdp_jax as fm
from fmdp_jax.core.protocols import Situation, Transition
from fmdp_jax.core.scopes import Layout
from fmdp_jax.learners import traces
from fmdp_jax.learners.weights import Weights
from fmdp_jax.models.counts import FactoredCounts
from fmdp_jax.models.successors import SuccessorCounts
from fmdp_jax.sweeps.batching import batches
from fmdp_jax.sweeps.cells import make_cell
from fmdp_jax.sweeps.program import build_program
from tests import oracles
from tests.toys import Corridor, forest, quiet_sweep, random_model

L = fm.learners


@fm.pytree
class Shaped(Corridor):
    spec: fm.Spec = fm.static(default=fm.Spec(("a", "b"), (5, 4), 1))


def feed(learner, env, steps):
    """The learner's tables after the given transitions."""
    ready = learner.prepare(env, len(steps.reward))

    def one(state, inputs):
        step, first = inputs
        state, _ = ready.act(state, Situation(step.observation, None, first), jnp.zeros(1))
        return ready.update(state, step, jnp.zeros(1)), None

    firsts = np.append(True, steps.terminated[:-1])
    return learner.weights(jax.lax.scan(one, ready.init(env.spec), (steps, firsts))[0], env)


def random_steps(count=300):
    random = np.random.default_rng(0)
    path, lasts = random.integers([5, 4], size=(count + 1, 2)), random.random(count) < 0.05
    return Transition(
        path[:-1],
        np.zeros(count, int),
        random.normal(size=count),
        path[1:],
        None,
        lasts,
        0 * lasts > 0,
    )


@pytest.mark.parametrize("kind", traces.KINDS)
@pytest.mark.parametrize(("decay", "advantage"), [(0.7, 0), (0.7, 99), (1.0, 0)])
def test_sparse_and_dense_traces_equal_the_textbook(kind, decay, advantage, monkeypatch):
    monkeypatch.setattr(traces, "DENSE_ADVANTAGE", advantage)
    steps, gamma = random_steps(), 1.0 if decay == 1 else 0.9
    learner = L.PolicyEvaluation(
        0.05, gamma, decay, scopes=["a", "b"], traces=kind, trace_cutoff=1e-8
    )
    pairs = zip(
        steps.observation + np.array([0, 5]), steps.next_observation + np.array([0, 5]), strict=True
    )
    expected = oracles.td_lambda(pairs, steps.reward, steps.terminated, 9, 0.05, gamma, decay, kind)
    np.testing.assert_allclose(
        np.concatenate(list(feed(learner, Shaped(), steps).values())), expected, atol=2e-5
    )


@pytest.mark.parametrize("prize", [1, 1.0])
def test_a_trace_meets_the_last_reward_and_ends_with_the_episode(prize):
    learner = L.Sarsa(learning_rate=0.5, discount=1.0, trace_decay=0.5)
    np.testing.assert_allclose(
        fm.train(Corridor(prize), learner, 3).weights["x",], [1 / 8, 1 / 4, 1 / 2, 0]
    )
    np.testing.assert_allclose(
        fm.train(Corridor(prize), learner, 4).weights["x",], [3 / 16, 1 / 4, 1 / 2, 0]
    )


def test_a_trace_lives_on_in_a_task_without_episodes():
    cycle = fm.from_arrays([np.roll(np.eye(3), 1, 1)], [0, 0, 1], layout="pymdptoolbox", start=0)
    agent = fm.train(cycle, L.Sarsa(learning_rate=1.0, discount=0.5, trace_decay=1.0), 3)
    np.testing.assert_allclose(agent.weights["state",], [0.25, 0.5, 1])


@pytest.mark.parametrize(
    "learner", [L.Sarsa, L.QLearning, L.ExpectedSarsa, L.TrueOnlineSarsa, L.VTable]
)
def test_a_time_limit_is_not_a_termination(learner):
    model = fm.from_arrays([[[1]]], [1], layout="pymdptoolbox", discount=0.9, horizon=5)
    assert fm.train(model, learner(), 2000).weights["state",] == pytest.approx(10, rel=1e-4)


def test_each_rule_has_its_own_fixed_point():
    model, settings = forest(0.9), {"epsilon": 1.0, "trace_decay": 0.0, "learning_rate": 0.002}
    optimal = fm.train(model, L.QLearning(**settings), 400_000).weights["state",].max(axis=1)
    uniform = fm.train(model, L.ExpectedSarsa(**settings), 400_000).weights["state",].mean(axis=1)
    always = fm.train(
        model, L.PolicyEvaluation(0.002, policy=fm.Blind.always(model.spec, 0)), 400_000
    )
    np.testing.assert_allclose(optimal, [26.244, 29.484, 33.484], rtol=0.03)
    np.testing.assert_allclose(
        uniform, fm.evaluate(model, fm.Blind.uniform(model.spec)).v, rtol=0.03
    )
    np.testing.assert_allclose(always.weights["state",], [26.244, 29.484, 33.484], rtol=0.05)


def test_ties_break_uniformly_and_exploration_stays_legal():
    uniforms = jax.random.uniform(jax.random.key(0), (10_000,))
    for count in (4, 40):
        actions = jax.vmap(lambda u, n=count: fm.epsilon_greedy(jnp.zeros(n), 0.0, u))(uniforms)
        np.testing.assert_allclose(np.bincount(actions), 10_000 / count, rtol=0.25)
    legal = jnp.array([True, False, True, True])
    actions = jax.vmap(lambda u: fm.epsilon_greedy(jnp.array([0.0, 9, 1, 0]), 0.3, u, legal))(
        uniforms
    )
    np.testing.assert_allclose(np.bincount(actions) / 10_000, [0.1, 0, 0.8, 0.1], atol=0.015)


@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adagrad(0.1)])
def test_sparse_updates_equal_dense_optax(optimizer):
    random, dense = np.random.default_rng(0), jnp.zeros(16)
    sparse, state = Weights.create(optimizer, dense), optimizer.init(dense)
    for _ in range(10):
        entries, direction = jnp.array(random.permutation(16)[:3]), jnp.array(random.normal(size=3))
        moved = sparse.read(entries).descend(optimizer, direction, jnp.ones(3, bool), 1)
        sparse = sparse.write(entries, moved)
        change, state = optimizer.update(jnp.zeros(16).at[entries].set(-direction), state)
        dense += change
    np.testing.assert_allclose(sparse.values, dense, atol=1e-6)


@pytest.mark.parametrize("learner", [L.TrueOnlineSarsa(), L.FactoredSarsa()])
def test_the_form_of_the_trace_changes_no_run(learner, monkeypatch, clear_programs):
    curves = []
    for advantage, seeds in ((0, 2), (10**6, 70)):
        monkeypatch.setattr(traces, "DENSE_ADVANTAGE", advantage)
        clear_programs()
        results = quiet_sweep(fm.envs.NewTies.of_size(1620), learner, seeds, 2000)
        curves.append(results.curves.reward.sel(seed=[0, 1]))
    np.testing.assert_array_equal(*curves)


@pytest.mark.parametrize("decay", [0.7, 0.99])
def test_a_sparse_trace_carries_the_optimisers_state(decay, monkeypatch):
    learner = L.PolicyEvaluation(0.3, 1.0, decay, scopes=["a", "b"], optimizer=optax.adam)
    tables = []
    for advantage in (0, 99):
        monkeypatch.setattr(traces, "DENSE_ADVANTAGE", advantage)
        tables.append(np.concatenate(list(feed(learner, Shaped(), random_steps()).values())))
    assert np.ptp(tables[0]) > 0.1
    np.testing.assert_allclose(*tables, atol=1e-4)


def test_a_stateful_optimiser_runs_in_a_sweep():
    learner = L.Sarsa(optimizer=optax.adagrad)
    results = quiet_sweep(fm.envs.NewTies.of_size(1620), learner, 8, 5000)
    assert results.summary().final_mean[0] > 0.8


def test_the_per_scope_expectation_equals_brute_force():
    random, spec = np.random.default_rng(0), fm.Spec(("a", "b", "c"), (2, 3, 2), 2)
    parents = [("a", ("a", "b")), ("b", ("c",)), ("c", ())]
    model, seen = FactoredCounts.empty(spec, parents), []
    for _ in range(25):
        seen.append((random.integers(spec.sizes), random.integers(2), random.integers(spec.sizes)))
        model = jax.jit(FactoredCounts.record)(model, *seen[-1])
    scopes = [("a'", "b'"), ("b", "c'", "action"), ("a",)]
    layout = Layout.over_transitions(spec, scopes)
    weights = jnp.array(random.normal(size=layout.size))
    tables, expect = (
        list(map(np.array, layout.split(weights).values())),
        jax.jit(lambda x: model.predict(x).expect(layout, weights)),
    )

    def chance(x, action, variable, scope, value):
        later = [
            y[variable] for was, a, y in seen if a == action and all(was[v] == x[v] for v in scope)
        ]
        return np.mean(np.array(later or [x[variable]]) == value)

    for *x, action in np.ndindex(*spec.sizes, 2):
        expected = sum(
            np.prod(
                [chance(x, action, v, scope, y[v]) for v, scope in enumerate([(0, 1), (2,), ()])]
            )
            * (tables[0][y[0], y[1]] + tables[1][x[1], y[2], action] + tables[2][x[0]])
            for y in np.ndindex(spec.sizes)
        )
        assert expect(jnp.array(x))[action] == pytest.approx(expected, abs=1e-5)


def test_counted_successors_equal_a_dense_model():
    random, model = np.random.default_rng(0), SuccessorCounts.empty(30, 2, 600)
    steps = random.integers([3, 2, 5, 30], size=(600, 4))
    for state, action, reward, successor in steps:
        model = jax.jit(SuccessorCounts.record)(
            model, state, action, 1.0 * reward, successor, False
        )
    values = random.normal(size=30)
    for state, action in np.ndindex(3, 2):
        mine = steps[(steps[:, 0] == state) & (steps[:, 1] == action)]
        found = model.look_ahead(jnp.int32(state), jnp.array(values), 0.9, 7.0)[action]
        assert found == pytest.approx((mine[:, 2] + 0.9 * values[mine[:, 3]]).mean(), abs=1e-4)
    np.testing.assert_allclose(model.look_ahead(jnp.int32(9), jnp.array(values), 0.5, 7.0), 3.5)


def test_storage_by_visited_state_changes_nothing():
    env = fm.envs.NewTies.of_size(6480)
    dense, hashed = (fm.train(env, L.Sarsa(max_states=most), 5000).weights for most in (9000, 3000))
    np.testing.assert_array_equal(*dense.values(), *hashed.values())
    with pytest.raises(ValueError, match="max_states"):
        fm.train(env, L.Sarsa(max_states=10), 5000)


def test_more_states_than_an_integer_holds():
    results = quiet_sweep(fm.envs.sysadmin(40), L.QLearning(), 1, 200)
    assert 0 < results.final.reward.item() < 40
    with pytest.raises(ValueError, match="limit"):
        fm.train(fm.envs.sysadmin(40), L.Sarsa(scopes=[[f"m{i}" for i in range(39)], ["m39"]]), 1)


@pytest.mark.parametrize("by_name", [False, True])
def test_planning_on_a_learned_model_finds_a_good_policy(by_name):
    model = random_model(0, discount=0.9)[0]
    learner = L.FactoredTD(0.05, epsilon=1.0, parents=model.structure.parents if by_name else None)
    learned = fm.train(model, learner, 60_000).model
    best, believed = fm.value_iteration(model), fm.value_iteration(learned)
    np.testing.assert_allclose(believed.v, best.v, rtol=0.05)
    assert fm.evaluate(model, believed.policy).value == pytest.approx(best.value, rel=0.01)


@pytest.mark.parametrize("learner", [L.Sarsa(), L.VTable(), L.FactoredTD()])
def test_a_step_never_copies_a_table(learner):
    (batch,) = batches([make_cell(fm.envs.NewTies.of_size(2_654_208), learner, 20_000)])
    module = build_program(batch.signature).advance.llvm_program.emit_cpu_module(8)
    assert module.scratch_bytes < 2**16


@pytest.mark.parametrize(
    ("learner", "cause"),
    [
        (L.Sarsa(epsilon=2), "epsilon"),
        (L.Sarsa(learning_rate=float("nan")), "learning_rate"),
        (L.Sarsa(scopes=["y"]), "'y'"),
        (L.Sarsa(optimizer=optax.adam(0.1)), "optax.adam"),
        (L.FactoredTD(), "no structure"),
        (L.QLearning(traces="dutch"), "true-online"),
        (L.ZLearning(), "LinearEnv"),
        (L.Sarsa, "instance"),
    ],
)
def test_bad_learners_are_refused(learner, cause):
    with pytest.raises(ValueError, match=cause):
        fm.train(Corridor(), learner, 1)


def test_z_learning_converges_under_every_policy():
    env = fm.envs.LinearEnv.of(fm.default_map())
    learners = {
        policy: L.ZLearning(policy) for policy in ("passive", "random", "egreedy", "greedy")
    }
    errors = quiet_sweep(env, learners, 8, 10**6, points=[10**4, 10**5]).curves.error.median(
        "seed"
    )[0]
    assert (errors[:, -1] < [0.06, 0.02, 0.03, 1e-5]).all()
    assert (errors[:3, 0] > errors[:3, 1]).all() and errors.values[:, 1].argmax() == 0


def test_z_learning_neither_underflows_nor_minds_dead_ends():
    passive = [[0, 0.5, 0.25, 0.25], [0.5, 0, 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    dead_end = fm.LinearMDP.create(passive, 1.0, [2], 3.0, np.full((4, 4), 0.5))
    for problem in (dataclasses.replace(fm.default_map(), cost=100.0), dead_end):
        env = fm.envs.LinearEnv.of(problem)
        np.testing.assert_allclose(
            fm.train(env, L.ZLearning(), 100_000).values, env.exact, rtol=1e-3
        )
    np.testing.assert_allclose(
        fm.train(env, L.ZLearning("random"), 100_000).values, env.exact, rtol=0.02
    )


def test_conformance_checks_pass_the_built_ins_and_catch_faults():
    model = random_model(1, banned=True, horizon=7)[0]
    for env in (fm.envs.NewTies(), model):
        fm.testing.check_environment(env, 30)
    for learner in (L.Sarsa(), L.VTable(), L.FactoredTD(), L.FactoredSarsa(initial_value=1.0)):
        fm.testing.check_learner(learner, model, 30)

    @fm.pytree
    class Overrun(Corridor):
        def step(self, x, action, key):
            return x + 1, fm.TimeStep(x[None] + 1)

    @fm.pytree
    class Faulty:
        fault: str = fm.static()

        def init(self, spec):
            return jnp.zeros(spec.sizes[0])

        def act(self, table, situation, key):
            return table, {"range": 3, "padding": len(table) % 2 + 1}.get(self.fault, 2)

        def update(self, table, step, key):
            return (
                table[1:]
                if self.fault == "shapes"
                else table + table[step.observation[1] * (self.fault == "bounds")]
            )

    with pytest.raises(AssertionError, match="x reached"):
        fm.testing.check_environment(Overrun())
    for fault, message in (
        ("range", "range"),
        ("padding", "padded"),
        ("shapes", "shapes"),
        ("bounds", "bounds"),
    ):
        with pytest.raises(AssertionError, match=message):
            fm.testing.check_learner(Faulty(fault), random_model(1)[0], 30)
