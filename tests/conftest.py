import os
import sys
import tempfile

import pytest

CACHE = tempfile.TemporaryDirectory()
# Commands started by the tests share one compilation cache, apart from the user's.
os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE.name


class MissingRddlFinder:
    """Skips a test when it imports the `rddl` extra, which Python 3.15 cannot install."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ("pyRDDLGym", "rddlrepository"):
            pytest.skip("the rddl extra is not installed")


# It comes last, so it sees only the modules that no other finder has.
sys.meta_path.append(MissingRddlFinder)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a GPU, and compare with the CPU")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture
def clear_programs():
    """Forget the traced programs around a test that counts them or patches their code."""
    from fmdp_jax.sweeps.program import build_program

    build_program.cache_clear()
    yield build_program.cache_clear
    build_program.cache_clear()


@pytest.fixture
def count_programs(clear_programs):
    """How many programs the test has traced."""
    from fmdp_jax.sweeps.program import build_program

    return lambda: build_program.cache_info().currsize
