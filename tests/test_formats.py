import contextlib
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import fmdp_jax as fm
from experiments.competition import DOMAINS
from fmdp_jax.formats.rddl.reader import rddl_paths
from tests.rddl_agreement import disagreement
from tests.toys import quiet_sweep, random_model

seeded = settings(derandomize=True, database=None, deadline=None)
MAP = "..#\n#.G\n"
MOVING_AI = "type octile\nheight 2\nwidth 3\nmap\n.G@\nTS.\n"


@pytest.mark.parametrize(
    "text",
    [
        MAP.replace("\n", "\r\n"),
        "\ufeff" + MAP,
        "\n..#  \n\n#.g\t",
        MAP.replace("\n", "\r"),
        MOVING_AI,
    ],
)
def test_maps_as_people_save_them(text, tmp_path):
    (tmp_path / "map").write_bytes(text.encode())
    grid = fm.read_map(tmp_path / "map", [(2, 1)] * (text == MOVING_AI))
    assert grid.free.tolist() == [[True, True, False], [False, True, True]]
    assert np.argwhere(grid.goals).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "goals", "cause"),
    [
        ("..\n\n.G.", [], "line 3 has 3 cells"),
        ("..\n.x", [], "line 2, column 2"),
        ("", [], "empty"),
        (MAP, [(2, 0)], "2,0 is in a wall"),
        (MAP, [(-1, 0)], "outside"),
        (MOVING_AI.replace("2", "3"), [], "height 3"),
        (MOVING_AI.replace("2", "99999999"), [], "limit"),
    ],
)
def test_bad_maps_are_refused(text, goals, cause):
    with pytest.raises(ValueError, match=cause):
        fm.parse_map(text, goals)


@seeded
@given(st.text(".#Gg \n\rx") | st.lists(st.sampled_from(MOVING_AI.splitlines())).map("\n".join))
def test_any_text_is_a_right_map_or_a_clear_error(text):
    try:
        grid = fm.parse_map(text)
    except ValueError as error:
        assert re.search("line|empty|header", str(error))
    else:
        cells = "".join(text.split("map")[-1].split())
        assert grid.free.ravel().tolist() == [cell in ".GgS" for cell in cells]


@seeded
@given(
    arrays(
        float,
        array_shapes(min_dims=0, max_dims=3, max_side=2),
        elements=st.sampled_from([0, 0.5, 1, -1, np.nan]),
    ),
    arrays(
        float,
        array_shapes(min_dims=0, max_dims=3, max_side=2),
        elements=st.sampled_from([0, 1, -np.inf, np.nan]),
    ),
    st.sampled_from(["quantecon", "pymdptoolbox"]),
)
def test_any_arrays_are_a_sound_model_or_a_clear_error(transitions, rewards, layout):
    try:
        model = fm.from_arrays(transitions, rewards, layout=layout)
    except ValueError as error:
        assert re.search("layout|shape|probabilit|reward|legal", str(error))
    else:
        np.testing.assert_allclose(np.bincount(model.rows, model.probabilities)[model.rows], 1)
        assert np.isfinite(model.rewards).all()


@pytest.mark.parametrize("domain", DOMAINS)
def test_imports_agree_with_the_reference_simulator(domain):
    assert disagreement(domain, 1, steps=120) is None


def test_action_constraints_are_respected():
    assert fm.rddl_instance("Elevators_MDP_ippc2011", 5).spec.actions == 25


DOMAIN = """
domain lamp {
    pvariables {
        on : { state-fluent, bool, default = false };
        press : { action-fluent, bool, default = false };
        lit : { interm-fluent, bool };
    };
    cpfs { lit = on | press; on' = lit ^ Bernoulli(0.75); };
    reward = 2 * on - press;
    action-preconditions { on => ~press; };
}
"""
INSTANCE = """
non-fluents room { domain = lamp; }
instance one {
    domain = lamp; non-fluents = room; max-nondef-actions = 1; horizon = 2; discount = 1.0;
}
"""


def read(folder, domain):
    for name, text in (("domain", domain), ("instance", INSTANCE)):
        Path(folder, name).write_bytes(text.encode())
    return fm.read_rddl(Path(folder, "domain"), Path(folder, "instance"))


@pytest.mark.parametrize("text", [DOMAIN, "\ufeff" + DOMAIN.replace("\n", "\r\n")])
def test_a_hand_computed_domain(text, tmp_path):
    model = read(tmp_path, text)
    assert fm.value_iteration(model).value == pytest.approx(0.5)
    assert model.simulator.legal(jax.numpy.ones(1, int)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Bernoulli(0.75)", "(Normal(0, 1) > 0)", "Normal"),
        ("Bernoulli(0.75)", "Bernoulli(1.5)", "outside 0 to 1"),
        (
            "state-fluent, bool, default = false",
            "state-fluent, int, default = 0",
            "int state-fluent on",
        ),
        ("2 * on", "2 * on'", "next-state-fluent on'"),
        ("on | press", "Bernoulli(0.5)", "random interm-fluent lit"),
        ("2 * on", "2 * off", "off"),
        ("2 * on", "2 * # on", "illegal character"),
        ("cpfs {", "cpfs", "not valid RDDL"),
    ],
)
def test_unsupported_rddl_is_refused_by_name(old, new, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, DOMAIN.replace(old, new))


def _joined(parts):
    forms = {"+": "+", "-": "-", "*": "*", "<=": "<=", "==": "=="}
    return st.tuples(parts, st.sampled_from(list(forms)), parts).map(lambda p: f"({' '.join(p)})")


@settings(seeded, max_examples=15)
@given(st.recursive(st.sampled_from(["on", "press", "2", "0", "0.5"]), _joined, max_leaves=8))
def test_any_reward_expression_means_what_it_says(tmp_path_factory, expression):
    model = read(tmp_path_factory.mktemp("rddl"), DOMAIN.replace("2 * on - press", expression))
    for on, press in np.ndindex(2, 2):
        found = model.simulator.outcome(np.array([[on]]), np.array([press]))[0]
        assert found == pytest.approx(float(eval(expression, {"on": on, "press": press})))


@settings(seeded, max_examples=15)
@given(st.integers(0, 2500), st.integers(1, 40))
def test_damaged_rddl_gives_a_model_or_a_value_error(tmp_path_factory, start, length):
    domain, instance = rddl_paths("SysAdmin_MDP_ippc2011", 1)
    text, path = (
        re.sub("//.*", "", Path(domain).read_text()),
        tmp_path_factory.mktemp("rddl") / "domain",
    )
    path.write_text(text[: start % len(text)] + text[start % len(text) + length :])
    with contextlib.suppress(ValueError):
        assert len(fm.read_rddl(path, instance).spec.names) == 10


@pytest.mark.parametrize(("name", "optimum"), [("Taxi-v4", 7.93), ("CliffWalking-v1", -13)])
def test_default_q_learning_solves_the_toy_texts(name, optimum):
    model = fm.from_gymnasium(name)
    agent = fm.train(model, fm.learners.QLearning(), 300_000)
    assert fm.evaluate(model.replace(horizon=200), agent).value == pytest.approx(optimum, abs=0.15)


def test_tile_coded_sarsa_solves_mountain_car():
    results = quiet_sweep(
        fm.from_gymnax("MountainCar-v0"), fm.learners.Sarsa(), 8, 60_000, points=600
    )
    assert results.metric == "episode_return" and (results.final.episode_return > -150).all()
    assert np.isfinite(results.curves.episode_return).all()


def test_gymnax_time_limits_truncate_and_bins_cover_unbounded_spaces():
    car = fm.from_gymnax("MountainCar-v0")
    state = car.reset(jax.random.key(0))[0].replace(time=199)
    late, home = (
        car.step(s, 2, jax.random.key(0))[1] for s in (state, state.replace(position=0.55))
    )
    assert (late.truncated, late.terminated, home.truncated, home.terminated) == (
        True,
        False,
        False,
        True,
    )
    fm.testing.check_environment(fm.from_gymnax("CartPole-v1", tilings=1, bins=5), 50)
    with pytest.raises(ValueError, match="continuous actions"):
        fm.from_gymnax("Pendulum-v1")


@pytest.mark.parametrize(
    "env",
    [
        fm.envs.NewTies(),
        random_model(0, banned=True, horizon=5)[0],
        fm.envs.LinearEnv.of(fm.default_map()),
    ],
)
def test_exported_environments_pass_gymnasiums_checker(env):
    from gymnasium.utils.env_checker import check_env

    exported = fm.to_gymnasium(env)
    with warnings.catch_warnings(action="error"):
        check_env(exported, skip_render_check=True)
    assert exported.observation_space.contains(exported.reset(seed=1)[0])
