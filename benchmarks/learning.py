"""Every learner at 128 seeds, and beside its Numba loop at 16 seeds too."""

import functools
import inspect

import numpy as np

import fmdp_jax as fm
from benchmarks import custom_pairs, maps
from benchmarks.harness import Job, on_every_core
from fmdp_jax.cli.names import learner as get_learner
from fmdp_jax.core.machine import cores

SEED_COUNT, SMALL_SEED_COUNT = 128, 16
TABULAR = ("sarsa", "q-learning", "expected-sarsa", "true-online")


def bind_sweep(env, learner, steps, seed_count=SEED_COUNT):
    return functools.partial(fm.sweep, env, learner, seed_count, steps, progress=False)


def compare_with_numba(env, learner, steps, build_loop, command="", files=None, seed_count=None):
    """`build_loop` returns the peer, as a function of the seed and the number of steps."""

    @functools.cache
    def compile_loop():
        loop = build_loop()
        loop(0, 1000)
        return loop

    def build_job(count):
        def build_peers():
            loop = compile_loop()
            return {"Numba": lambda: on_every_core(lambda seed: loop(seed, steps), range(count))}

        full_command = command and f"{command} --seeds {count} --steps {steps}"
        return Job(bind_sweep(env, learner, steps, count), build_peers, full_command, files or {})

    job = build_job(seed_count or SEED_COUNT)
    job.smaller = None if seed_count else build_job(SMALL_SEED_COUNT)
    return job


def build_new_ties_job(name, size, steps=50_000, seed_count=None):
    env, learner = fm.envs.NewTies.of_size(size), get_learner(name)

    def build_loop():
        from benchmarks import numba_new_ties as loops

        others = {
            "factored-td": loops.factored_td,
            "factored-sarsa": loops.factored_sarsa,
            "v-table": loops.v_table,
            "random": loops.random_evaluation,
        }
        loop, prepared = others.get(name) or loops.q_table(name), learner.prepare(env, steps)
        names = "learning_rate", "discount", "trace_decay", "epsilon"
        world, settings = loops.world(env), np.float32([getattr(prepared, x) for x in names])
        return lambda seed, steps: loop(world, seed, steps, *settings)

    command = f"compare new-ties --learners {name} --sizes {size}"
    return compare_with_numba(env, learner, steps, build_loop, command, seed_count=seed_count)


def build_z_learning_job(policy, side, steps=300_000):
    grid = fm.default_map() if side == 10 else maps.with_goal(maps.rooms(side))
    env, learner = fm.envs.LinearEnv.of(grid), fm.learners.ZLearning(policy)

    def build_loop():
        from benchmarks import numba_z

        loop, world, c = (
            numba_z.z_learning(policy),
            numba_z.world(env),
            learner.prepare(env, steps).c,
        )
        return lambda seed, steps: loop(world, seed, steps, c, np.float32(learner.epsilon))

    command, files = f"compare map.txt --learners z-{policy}", {"map.txt": maps.as_text(grid)}
    return compare_with_numba(env, learner, steps, build_loop, command, files)


def build_custom_job(name, steps=50_000):
    env, learner = custom_pairs.PAIRS[name]

    def build_loop():
        from benchmarks import numba_custom_pairs

        return numba_custom_pairs.bind_loop(env, learner)

    command = f"compare pairs:{type(env).__name__} --learners pairs:{type(learner).__name__}"
    files = {"pairs.py": inspect.getsource(custom_pairs)}
    return compare_with_numba(env, learner, steps, build_loop, command, files)


def build_gym_job(name, steps=10_000):
    is_tabular = name.startswith("Taxi")
    env = fm.from_gymnasium(name) if is_tabular else fm.from_gymnax(name)

    def build_peers():
        from benchmarks import dense_traces

        run = (dense_traces.on_table if is_tabular else dense_traces.on_gymnax)(env, steps)
        parts = np.array_split(np.arange(SEED_COUNT), cores())
        run = run.lower(parts[0]).compile() if SEED_COUNT % cores() == 0 else run
        return {"dense traces": lambda: on_every_core(lambda x: np.asarray(run(x)), parts)}

    command = f"compare gym:{name} --learners sarsa --seeds {SEED_COUNT} --steps {steps}"
    return Job(bind_sweep(env, fm.learners.Sarsa(), steps), build_peers, command)


def build_sysadmin_job(name, machines, steps=2_000):
    command = f"compare sysadmin --learners {name} --sizes {machines}"
    sweep = bind_sweep(fm.envs.sysadmin(machines), get_learner(name), steps)
    return Job(sweep, command=f"{command} --seeds {SEED_COUNT} --steps {steps}")


JOBS = {
    **{
        f"{name}, New Ties {size:,}": functools.partial(build_new_ties_job, name, size)
        for name in ("factored-td", "factored-sarsa", *TABULAR, "v-table", "random")
        for size in (1_620, 2_654_208)
    },
    "factored-td, 10 seeds, 20,000 steps": functools.partial(
        build_new_ties_job, "factored-td", 50_000, 20_000, 10
    ),
    **{
        f"z-{policy}, {side}² map": functools.partial(build_z_learning_job, policy, side)
        for policy in ("passive", "random", "egreedy", "greedy")
        for side in (10, 64)
    },
    **{f"custom {name}": functools.partial(build_custom_job, name) for name in custom_pairs.PAIRS},
    **{f"sarsa, {x}": functools.partial(build_gym_job, x) for x in ("Taxi-v4", "MountainCar-v0")},
    **{
        f"{name}, SysAdmin {machines}": functools.partial(build_sysadmin_job, name, machines)
        for name in ("factored-td", "factored-sarsa")
        for machines in (10, 50)
    },
}
