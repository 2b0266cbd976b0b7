import importlib

import pytest

SCRIPTS = [
    "figure2",
    "figure3",
    "figure4",
    "figures5and6",
    "z_against_q",
    "regret",
    "competition",
    "ring_scaling",
]


def quick(name, folder):
    return importlib.import_module(f"experiments.{name}").main(["--quick", "--out", str(folder)])


@pytest.mark.parametrize("name", SCRIPTS)
def test_quick_mode_leaves_its_output(name, tmp_path):
    quick(name, tmp_path)
    assert max(path.stat().st_size for path in tmp_path.glob("*.*")) > 100


def test_costs_are_recovered_from_paths(tmp_path):
    assert quick("inverse_costs", tmp_path) < 0.1


def test_the_random_walk_has_its_textbook_shape(tmp_path):
    errors = quick("random_walk", tmp_path).fillna(9)
    assert errors[:, :, 0].values == pytest.approx(0.5477, abs=1e-4)
    for learner in errors:
        best, rates = learner.min("learning_rate").values, learner.idxmin("learning_rate").values
        assert 0 < best.argmin() < 5 and 0.22 < best.min() < 0.3 and best[-1] > 0.38
        assert rates[0] > rates[2] > rates[-1]
    assert errors[1, 3, -1] < 1 < errors[0, 3, -1]
