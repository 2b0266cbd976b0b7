"""Files that a release wrote open whole."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import fmdp_jax as fm
from fmdp_jax.core.files import read_arrays
from fmdp_jax.sweeps.store import Store, read_manifest
from tests import released

ROOT = Path(released.__file__).parent
EXPECTED = read_arrays(ROOT / "expected.npz")


@pytest.fixture(scope="module")
def cases():
    planned = {name: (model, None) for name, model in released.build_planned_cases().items()}
    return planned | {name: case[:2] for name, case in released.build_agent_cases().items()}


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("policies/*.npz")))
def test_policy_file_opens_and_survives_saving_again(name, cases, tmp_path):
    env, learner = cases[name]
    policy = fm.load_policy(ROOT / f"policies/{name}.npz", env, learner)
    actual = {f"{name}/{key}": x for key, x in released.describe_policy(policy, env).items()}
    assert set(actual) == {key for key in EXPECTED if key.startswith(f"{name}/")}
    for key, array in actual.items():
        np.testing.assert_allclose(array, EXPECTED[key], 1e-5, 1e-6, err_msg=key)
    fm.save_policy(tmp_path / "copy.npz", policy)
    assert set(read_arrays(tmp_path / "copy.npz")) == set(
        read_arrays(ROOT / f"policies/{name}.npz")
    )
    copy = fm.load_policy(tmp_path / "copy.npz", env, learner)
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (copy, policy)))


def test_stored_ring_becomes_the_queue_of_the_same_run(cases):
    """The noise is the release's, so the same seed repeats the stored run, trace and all."""
    env, learner = cases["sarsa-ring-trace"]
    stored = fm.load_policy(
        ROOT / "policies/sarsa-ring-trace.npz", env, learner
    ).state.estimate.trace
    repeated = fm.train(env, learner, 200, seed=3).state.estimate.trace
    np.testing.assert_array_equal(stored.entries, repeated.entries)
    np.testing.assert_allclose(stored.eligibility, repeated.eligibility, 1e-6)
    np.testing.assert_allclose(stored.flush().table.values, repeated.flush().table.values, 1e-4)


@pytest.mark.parametrize("learner", [fm.learners.VTable(), fm.learners.FactoredSarsa()])
def test_policy_file_of_another_learner_is_refused(learner, cases):
    with pytest.raises(ValueError, match=r"another learner.*state\."):
        fm.load_policy(
            ROOT / "policies/sarsa-ring-trace.npz", cases["sarsa-ring-trace"][0], learner
        )


@pytest.mark.parametrize(("name", "seeds"), [("finished", [0, 1, 2]), ("unfinished", [0, 1])])
def test_results_directory_opens_whole(name, seeds, tmp_path):
    results = fm.load(ROOT / name)
    assert results.curves.seed.values.tolist() == seeds and results.backend == "xla"
    for kind in ("curves", "final"):
        assert set(getattr(results, kind)) == {"reward", "episode_return"}
        for metric, values in getattr(results, kind).items():
            np.testing.assert_array_equal(values, EXPECTED[f"{name}/{kind}/{metric}"])
    assert "summary.csv" in {path.name for path in fm.report(results, tmp_path)}


def test_checkpoint_stays_readable_and_is_never_mixed_with_new_runs(tmp_path):
    directory = shutil.copytree(ROOT / "unfinished", tmp_path / "results")
    store = Store(directory, read_manifest(directory)[0])
    (checkpoint,) = map(store.read, store.paths("checkpoints"))
    assert 0 < checkpoint.step < 40 and checkpoint.state
    before = {path: path.read_bytes() for path in directory.rglob("*.*")}
    with pytest.raises(ValueError, match="still opens with load"):
        released.run_stored_sweep(directory, 4)
    assert {path: path.read_bytes() for path in before} == before


def test_hand_computed_results_open_whole():
    """Two seeds down a three-step corridor, whose last step pays 2 in one cell and 4 in another."""
    results = fm.load(ROOT / "corridor")
    assert results.axes == {"env": ["Corridor"], "learner": ["Sarsa"], "prize": [2.0, 4.0]}
    assert results.curves.seed.values.tolist() == [3, 7] and not results.diverged.any()
    rewards = np.broadcast_to(np.multiply.outer([[2], [4]], [0, 0, 1, 0, 0, 1]), (2, 2, 6))
    np.testing.assert_array_equal(results.curves.reward[0, 0], rewards)
    assert results.summary().final_mean.tolist() == [2, 4]
