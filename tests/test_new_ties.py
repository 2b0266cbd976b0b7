import dataclasses

import jax
import numpy as np
import pytest

import fmdp_jax as fm
from tests.toys import quiet_sweep

HEADINGS = [(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)]
PLANTS = [[(1, 2), (2, 4), (0, 5), (1, 7)], [(22, 2), (21, 4), (23, 5), (22, 7)]]


class Primitives:
    """The world, one primitive at a time."""

    def __init__(self, env):
        self.env, self.x, self.y, self.heading, self.energy = env, 0, 4, 0, 500
        self.bag, self.diet, self.memory, self.spent = [0, 0], [0, 1] * 4, set(), 0
        self.look()

    def look(self):
        hx, hy = HEADINGS[self.heading]
        for plant in PLANTS[0] + PLANTS[1]:
            dx, dy = plant[0] - self.x, plant[1] - self.y
            if hx and hy:
                seen = 0 <= dx * hx <= 5 and 0 <= dy * hy <= 5
            else:
                seen = abs(dx * hy + dy * hx) <= dx * hx + dy * hy <= 5
            self.memory |= {plant} if seen else set()

    def tick(self, gain=0):
        self.energy, self.spent = (
            min(max(self.energy + gain - self.env.tick, 0), 1000),
            self.spent + 1,
        )
        self.look()

    def go(self, heading, moves):
        while self.heading != heading:
            self.heading = (self.heading + (1 if (heading - self.heading) % 8 <= 4 else -1)) % 8
            self.tick()
        for _ in range(moves):
            x, y = self.x + HEADINGS[heading][0], self.y + HEADINGS[heading][1]
            if 0 <= x < 24 and 0 <= y < 9:
                self.x, self.y = x, y
            self.tick()

    def walk(self, x, y):
        while (self.x, self.y) != (x, y):
            self.go(HEADINGS.index((np.sign(x - self.x), np.sign(y - self.y))), 1)

    def distance(self, cell):
        return max(abs(cell[0] - self.x), abs(cell[1] - self.y))

    def nearest(self, kind):
        return min((p for p in PLANTS[kind] if p in self.memory), key=self.distance, default=None)

    def macro(self, action, uniform):
        self.spent, kind = 0, action % 2
        if action < 2:
            gain = self.env.meal * min(8 - self.diet.count(kind), 4) // 4 * (self.bag[kind] > 0)
            if self.bag[kind]:
                self.bag[kind], self.diet = self.bag[kind] - 1, [*self.diet[1:], kind]
            self.tick(gain)
        elif action < 4 and self.nearest(kind):
            self.walk(*self.nearest(kind))
            for _ in range(max(min(self.env.pick, 8 - self.bag[kind]), 1)):
                self.bag[kind] = min(self.bag[kind] + 1, 8)
                self.tick()
        elif action == 6:
            self.walk(0, 4)
        elif action != 4:
            self.go(int(uniform * 64) // 8, int(uniform * 64) % 8 + 1)
        while self.spent < (5 if action == 4 else self.env.least):
            self.tick()

    def observe(self):
        e, b, _, h, _, d, *_ = self.env.spec.sizes
        inside = 1 + (self.energy - 200) * (e - 2) // 601
        return [
            0 if self.energy < 200 else e - 1 if self.energy > 800 else inside,
            *(int(np.ceil(items * (b - 1) / 8)) for items in self.bag),
            *(self.diet.count(kind) * h // 9 for kind in (0, 1)),
            *((self.distance(p) if (p := self.nearest(kind)) else 23) * d // 24 for kind in (0, 1)),
            self.distance((0, 4)) * 5 // 24,
        ]


@pytest.mark.parametrize(("size", "preset"), [(1620, "lean"), (2654208, "plenty")])
def test_macros_equal_their_primitives(size, preset):
    env = fm.envs.NewTies.of_size(size, preset, home=True, home_penalty=0.1)
    step, random, energies = jax.jit(env.step), np.random.default_rng(0), set()
    for _ in range(10):
        state, world = env.reset(None)[0], Primitives(env)
        for action in random.choice(7, 200, p=[0.35, 0.35, 0.1, 0.1, 0.03, 0.04, 0.03]):
            noise, before = random.random(1, np.float32), world.energy
            state, seen = step(state, action, noise)
            world.macro(action, noise[0])
            assert (state.energy, seen.metrics["time_in_range"].weight) == (
                world.energy,
                world.spent,
            )
            assert seen.observation.tolist() == world.observe()
            change = (world.energy - before) / 1000
            if world.energy < 200:
                reward = change if change > 0 else -1
            else:
                reward = min(change, 0) if world.energy <= 800 else -change if change < 0 else -1
            assert seen.reward == pytest.approx(
                reward - 0.1 * world.distance((0, 4)) / 23, abs=1e-6
            )
            energies.add(world.observe()[0])
    assert len(energies) >= 3


def test_sizes_are_the_papers():
    assert [fm.envs.NewTies.of_size(size).spec.states for size in fm.envs.NewTies.sizes] == list(
        fm.envs.NewTies.sizes
    )
    assert fm.envs.NewTies.of_size(50_000, home=True).spec.states == 250_000


def test_factored_td_learns_every_size_under_one_compilation(count_programs):
    envs = {size: fm.envs.NewTies.of_size(size) for size in fm.envs.NewTies.sizes}
    results = quiet_sweep(envs, fm.learners.FactoredTD(), 100, 20_000)
    assert results.summary().final_mean.min() >= 0.95
    assert count_programs() == 1


def test_the_other_learners_reach_the_prototypes_scores():
    learners = [fm.learners.Sarsa(), fm.learners.VTable(), fm.learners.FactoredSarsa()]
    scores = quiet_sweep(fm.envs.NewTies.of_size(50_000), learners, 32, 20_000).summary().final_mean
    np.testing.assert_allclose(scores, [0.96, 1, 1], atol=0.02)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="no size 7"):
        fm.envs.NewTies.of_size(7)
    with pytest.raises(ValueError, match="tick"):
        fm.train(dataclasses.replace(fm.envs.NewTies(), tick=-1), fm.learners.Sarsa(), 1)
