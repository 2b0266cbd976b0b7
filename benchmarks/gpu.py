"""On a GPU: agreement with the CPU, and throughput on both back ends. python -m benchmarks.gpu"""

import concurrent.futures
import multiprocessing
import sys
import time

import jax
import numpy as np

import fmdp_jax as fm
from benchmarks import custom_pairs, maps
from fmdp_jax.cli.names import learner as get_learner

NEW_TIES_LEARNERS = "factored-td", "factored-sarsa", "sarsa", "q-learning", "v-table"
SEED_COUNTS = 128, 1024, 16_384, 131_072
LLVM_STEPS, XLA_STEPS, XLA_SEEDS = 100_000, 2_000, 16_384
RING_MACHINES = 20


def build_pairs():
    ties = fm.envs.NewTies.of_size(1_620)
    return {
        **{f"{name}, New Ties 1,620": (ties, get_learner(name)) for name in NEW_TIES_LEARNERS},
        "z-greedy, 10² map": (fm.envs.LinearEnv.of(fm.default_map()), get_learner("z-greedy")),
        "custom Q-table, windy grid": custom_pairs.PAIRS["Q-table, windy grid"],
    }


def compute_answers():
    """The curves of 64 seeds on the LLVM back end, and exact values."""
    pairs, grid = build_pairs(), maps.with_goal(maps.rooms(64))
    # Solved on the host, so that both devices learn the same problem to the last bit.
    pairs["z-greedy, 10² map"] = (
        fm.envs.LinearEnv.of(fm.default_map().to_mdp()),
        get_learner("z-greedy"),
    )
    pairs["custom MLP"] = custom_pairs.PAIRS["MLP with Adam, cart-pole"]
    options = {"seeds": 64, "steps": 5000, "progress": False, "backend": "llvm"}
    return {
        **{name: fm.sweep(*x, **options).curves.to_array().values for name, x in pairs.items()},
        "simulation": fm.simulate(fm.envs.sysadmin(20), backend="llvm").returns,
        "exact grid": grid.flatten(fm.solve(grid, method="device").v),
        "exact ring": fm.value_iteration(fm.envs.sysadmin(10)).v,
    }


def check_agreement():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        on_cpu, has_passed = pool.submit(compute_on_cpu), True
        for name, values in compute_answers().items():
            is_identical = np.array_equal(values, on_cpu.result()[name])
            is_close = name.startswith("exact") and np.allclose(values, on_cpu.result()[name], 2e-4)
            verdict = "identical to" if is_identical else "close to" if is_close else "DIFFERS from"
            print(f"{name}: {verdict} the CPU's", flush=True)
            has_passed &= is_identical or is_close
    return has_passed


def compute_on_cpu():
    jax.config.update("jax_platforms", "cpu")
    return compute_answers()


def measure_rate(env, learner, seed_count, steps, backend):
    """Millions of steps a second, in the faster of two sweeps unless the first is long."""
    durations = []
    while len(durations) < 2 and sum(durations) < 2:
        results = fm.sweep(env, learner, seed_count, steps, progress=False, backend=backend)
        durations.append(results.run_seconds)
    return f"{seed_count * steps / min(durations) / 1e6:,.0f}"


def main():
    if jax.default_backend() == "cpu":
        sys.exit("JAX sees no GPU; install it with: pip install 'fmdp-jax[cuda]'")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    has_passed = check_agreement()
    print(f"| Job | {' | '.join(f'{count:,}' for count in SEED_COUNTS)} | XLA, {XLA_SEEDS:,} |")
    for number, (name, pair) in enumerate(build_pairs().items()):
        counts = SEED_COUNTS[:-1] if number else SEED_COUNTS
        rates = [measure_rate(*pair, count, LLVM_STEPS, "llvm") for count in counts]
        rates += [""] * (len(SEED_COUNTS) - len(counts))
        rates.append(measure_rate(*pair, XLA_SEEDS, XLA_STEPS, "xla"))
        print(f"| {name} | {' | '.join(rates)} |", flush=True)
    start_time = time.perf_counter()
    value = fm.value_iteration(fm.envs.sysadmin(RING_MACHINES)).value
    print(f"ring {RING_MACHINES}: value {value:.6f} in {time.perf_counter() - start_time:.1f} s")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
