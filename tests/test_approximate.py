import dataclasses

import numpy as np
import pytest

import fmdp_jax as fm
from fmdp_jax.core.scopes import Layout
from fmdp_jax.models.basis import spanning_features
from fmdp_jax.planners.elimination import Eliminator, elimination_order
from fmdp_jax.planners.fitted import factored_value_iteration
from fmdp_jax.planners.lookahead import Lookahead
from fmdp_jax.planners.policy_iteration import improvements
from tests import oracles
from tests.toys import random_model


def states_of(model):
    return np.array(list(np.ndindex(model.spec.sizes)))


def basis_of(model, scopes):
    return spanning_features(Layout.over_states(model.spec, scopes))


def nth(series, count):
    return [next(series) for _ in range(count)][-1]


def test_a_full_basis_recovers_the_exact_values():
    model, flat, paid = random_model(0, banned=True, discount=0.9)
    expected, everything = oracles.flat_optimum(flat, paid, 0.9), [model.spec.names]
    policies = [fm.plan(model, method, 600, everything).policy for method in ("fvi", "alp")]
    policies.append(nth(improvements(model, basis_of(model, everything), 0.9, 12, 0), 15))
    for policy in policies:
        np.testing.assert_allclose(policy.values(states_of(model)), expected, rtol=1e-3)


def test_lookahead_and_elimination_equal_brute_force():
    model, flat, paid = random_model(1, (2, 3, 2, 2), banned=True, discount=0.9)
    features, states = basis_of(model, [("x0", "x1"), ("x2", "x3")]), states_of(model)
    weights = np.random.default_rng(0).normal(size=len(features))
    v = (
        np.array([[all(x[i] == value for i, value in f) for f in features] for x in states])
        @ weights
    )
    q = paid + 0.9 * flat @ v
    policy = Lookahead.of(model, features, weights, 0.9, room=16)
    np.testing.assert_allclose(policy.action_values(states), q.T, atol=1e-5)
    deeper = paid + 0.9 * flat @ q.max(axis=0)
    np.testing.assert_allclose(
        dataclasses.replace(policy, samples=2000).action_values(states), deeper.T, atol=0.1
    )
    errors, where = Eliminator(model, features, elimination_order(model.skeleton, features)).worst(
        weights, 0.9
    )
    np.testing.assert_allclose(errors, (q - v).max(axis=1))
    np.testing.assert_allclose(
        (q - v)[range(3), np.ravel_multi_index(where, model.spec.sizes)], errors
    )


def test_the_linear_program_bounds_the_optimum():
    model = fm.envs.sysadmin(6)
    found, best = fm.plan(model, "alp", 600), fm.value_iteration(model)
    assert (found.policy.values(states_of(model)) >= best.v.ravel() - 1e-3).all()
    assert best.value <= found.upper_bound < 1.3 * best.value
    finite = model.replace(discount=1.0, horizon=10)
    assert fm.value_iteration(finite).value <= fm.plan(finite, "alp", 600).upper_bound
    assert best.value <= fm.plan(model, "alp", 0).upper_bound


def test_no_bound_is_claimed_from_sampled_constraints(monkeypatch):
    monkeypatch.setattr("fmdp_jax.planners.elimination.MAX_ENTRIES", 0)
    assert fm.plan(fm.envs.sysadmin(6), "alp", 600).upper_bound is None


def test_certain_transitions_and_no_constant_scope():
    flip = fm.Table(["x", "action"], lambda x, action: x ^ action)
    model = fm.FactoredMDP.create({"x": 2}, 2, {"x": flip}, fm.Table("x", [-5, -4]), discount=0.5)
    assert fm.plan(model, "alp", 600).upper_bound == pytest.approx(-9)


def test_factored_value_iteration_converges_from_any_start():
    model = fm.envs.sysadmin(6)
    features, random = basis_of(model, model.backproject()), np.random.default_rng(0)
    starts = (
        Lookahead.of(model, features, random.normal(0, size, len(features)), 0.95)
        for size in (0, 1, 1e4)
    )
    first, *others = (
        factored_value_iteration(model, features, start, 0).weights for start in starts
    )
    np.testing.assert_allclose(others, [first] * 2, atol=1e-3)


def test_features_grow_where_the_error_is():
    names = [f"x{i}" for i in range(14)]
    stay = {name: fm.Table(name, [[0.8, 0.2], [0.2, 0.8]]) for name in names}
    reward = fm.Table(["x3", "x7"], lambda a, b: a * b)
    model = fm.FactoredMDP.create(dict.fromkeys(names, 2), 1, stay, reward, discount=0.8)
    policy = nth(improvements(model, basis_of(model, [[name] for name in names]), 0.8, 16, 0), 2)
    assert len(policy.features()) == 16 and ((3, 1), (7, 1)) in policy.features()


def test_policy_iteration_beats_the_competition_planner():
    model = fm.rddl_instance("SysAdmin_MDP_ippc2011", 5)
    policy = nth(improvements(model, basis_of(model, model.backproject(1, 4)), 0.95, 256, 2**30), 4)
    assert fm.simulate(model, policy).mean > 620


def test_auto_is_exact_where_it_can_be_and_else_keeps_its_best_trial():
    assert fm.plan(fm.envs.sysadmin(4)).value == pytest.approx(
        fm.value_iteration(fm.envs.sysadmin(4)).value
    )
    navigation = fm.rddl_instance("Navigation_MDP_ippc2011", 10)
    found = fm.plan(navigation)
    returns = fm.simulate(navigation, found.policy, 4000)
    assert found.method == "exact" and abs(returns.mean - found.value) < 4 * returns.standard_error
    found = fm.plan(fm.envs.sysadmin(40), time=0, features=128)
    assert (
        found.value is None
        and found.method == max(found.trials, key=lambda trial: trial[1])[0] == "api"
    )


def test_every_kind_of_policy_survives_saving(tmp_path):
    model, learner = fm.envs.sysadmin(4), fm.learners.FactoredTD()
    policies = [fm.plan(model, method).policy for method in ("exact", "fvi")]
    for policy in (*policies, fm.Blind.always(model.spec, 2), fm.train(model, learner, 2000)):
        fm.save_policy(tmp_path / "policy.npz", policy)
        loaded = fm.load_policy(tmp_path / "policy.npz", model, learner)
        np.testing.assert_allclose(
            *(p.action_values(states_of(model)) for p in (policy, loaded)), 1e-6
        )
    assert fm.evaluate(model, loaded).value > 0.95 * fm.value_iteration(model).value
    with pytest.raises(ValueError, match="other variables"):
        fm.load_policy(tmp_path / "policy.npz", fm.envs.sysadmin(5), learner)
