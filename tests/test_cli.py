import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from fmdp_jax.cli.app import app
from fmdp_jax.formats.maps import DEFAULT_MAP


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("map.txt", DEFAULT_MAP), ("ragged.txt", "..\nG"), ("aimless.txt", "..")):
        (tmp_path / name).write_text(text)
    np.savez("arrays.npz", transitions=[[[1.0]]], rewards=[1.0], discount=0.5)


def fmdp(line):
    result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_compare_resumes_and_reports(tmp_path):
    line = "compare new-ties --learners factored-sarsa --sizes 1620,50000 --seeds 1 --steps 300"
    line += " --set learning_rate=0.1,0.3 --out o"
    first = fmdp(line)
    assert first["metric"] == "energy_in_range" and first["compile_seconds"] > 0
    assert [(row["size"], row["learning_rate"]) for row in first["rows"]][1:3] == [
        (1620, 0.3),
        (50000, 0.1),
    ]
    assert first["rows"][0]["final_ci"] == [None, None]
    assert fmdp(line)["rows"] == first["rows"] == fmdp("report o")["rows"]
    assert all(
        (tmp_path / "o" / name).stat().st_size
        for name in ("curves.png", "curves.csv", "summary.tex")
    )


@pytest.mark.parametrize(
    ("line", "metric", "size"),
    [
        ("inertia-grid --learners z-greedy", "error", 440),
        ("map.txt --learners z-random --walls absorptive", "error", 440),
        ("sysadmin --sizes 3 --learners q-learning", "reward", 3),
        ("rddl:Navigation_MDP_ippc2011:1 --learners factored-td", "episode_return", 4096),
        ("gym:FrozenLake-v1 --learners expected-sarsa", "episode_return", 16),
        ("tests.toys:Corridor --learners tests.test_sweeps:Recorder", "episode_return", 4),
    ],
)
def test_compare_takes_every_kind_of_environment(line, metric, size):
    found = fmdp(f"compare {line} --seeds 2 --steps 200")
    assert (found["metric"], found["rows"][0]["size"]) == (metric, size)
    assert np.isfinite(found["rows"][0]["final_mean"])


def test_solve_writes_states_values_and_a_picture(tmp_path):
    found = fmdp("solve map.txt --out o")
    assert (found["states"], found["unreachable"], found["converged"]) == (440, 0, True)
    with np.load("o/solution.npz") as stored:
        assert stored["v"].sum() == pytest.approx(6597.482449684)
        assert (stored["states"][stored["v"] == 0, 2:] == 9).all()
    assert (tmp_path / "o/solution.png").stat().st_size


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("rddl:SysAdmin_MDP_ippc2011:1 --method exact", 342.680464),
        ("gym:FrozenLake8x8-v1 --discount 0.99", 0.414640362),
        ("arrays.npz --layout pymdptoolbox --horizon 2", 1.5),
        ("sysadmin --size 3 --method alp", None),
    ],
)
def test_plan(line, value, tmp_path):
    found = fmdp(f"plan {line} --out o")
    assert found.get("value") == pytest.approx(value)
    assert value is None or abs(found["return_mean"] - value) <= 4 * found["return_se"]
    assert (tmp_path / "o/policy.npz").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compare new-ties --learners nope", "'nope'"),
        ("compare new-ties --sizes 1000", "no size 1000"),
        ("compare new-ties --set epsilon=2", "epsilon"),
        ("compare new-ties --set epsilon=high", "epsilon"),
        ("compare new-ties --learners z-greedy", "Z-learning"),
        ("compare nowhere", "nowhere"),
        ("compare gym:Nope-v0", "Nope"),
        ("compare rddl:Nope:1", "Nope"),
        ("compare absent:thing", "absent"),
        ("solve ragged.txt", "line 2"),
        ("solve aimless.txt", "no goal"),
        ("solve map.txt --goal 2,2", "2,2 is in a wall"),
        ("solve map.txt --hp 2", "hp"),
        ("solve absent.txt", "absent.txt"),
        ("plan arrays.npz", "layout"),
        ("plan sysadmin --size 99 --method exact", "at most"),
        ("plan gym:MountainCar-v0", "no transition model"),
        ("report .", "no results"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(line, cause):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == 2 and cause in result.stderr


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rddlrepository.core.manager", None)
    result = CliRunner().invoke(app, ["plan", "rddl:SysAdmin_MDP_ippc2011:1"])
    assert result.exit_code == 2 and "pip install 'fmdp-jax[rddl]'" in result.stderr


def test_help_does_not_load_jax():
    script = (
        "import sys; from fmdp_jax.cli.app import app;"
        "app(['--help'], standalone_mode=False); sys.exit('jax' in sys.modules)"
    )
    assert (
        b"compare"
        in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    )
