"""The New Ties world of Gyenes, Bontovics and Lőrincz, one macro per step."""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fmdp_jax.core.arrays import sample_integer, take_rows
from fmdp_jax.core.checks import check_count, check_range
from fmdp_jax.core.protocols import Spec, Structure, TimeStep, Weighted
from fmdp_jax.core.pytree import pytree, static
from fmdp_jax.envs.terrain import Terrain, nearest_plants, walks

EAT, COLLECT, WAIT, EXPLORE, GO_HOME = 0, 2, 4, 5, 6
HOME_LEVELS = 5

# Levels of energy, bag, history and distance for each size in the paper's Figure 3.
LEVELS = {
    1_620: (5, 2, 3, 3),
    3_645: (5, 3, 3, 3),
    6_480: (5, 4, 3, 3),
    11_520: (5, 4, 4, 3),
    20_480: (5, 4, 4, 4),
    32_000: (5, 4, 5, 4),
    50_000: (5, 4, 5, 5),
    112_500: (5, 6, 5, 5),
    381_024: (6, 7, 6, 6),
    1_075_648: (7, 8, 7, 7),
    2_654_208: (8, 9, 8, 8),
}
PRESETS = {
    "lean": {},
    "plenty": {"tick": 2, "meal": 150, "pick": 1, "least": 1},
}


class Agent(NamedTuple):
    """`memory` has a bit per plant seen, and `diet` a bit per meal, the latest lowest."""

    pose: Array
    memory: Array
    energy: Array
    bag: tuple[Array, Array]
    diet: Array


@pytree
class NewTies:
    """An agent keeps its energy in range by eating two foods that grow far apart.

    The actions are: eat food 0 or 1, collect food 0 or 1, wait, explore and, with `home`, go home.

    Attributes:
        energy_levels, bag_levels, history_levels, distance_levels: How finely the agent sees.
        tick: Energy spent on each primitive.
        meal: Energy from a meal, if its food is at most half of the recent diet.
        pick: Items that one collect macro picks.
        least: Macros are padded with idles to this many primitives.
        home_penalty: The cost of ending a macro as far from home as can be; the paper's is 0.1.
        home: Whether the agent has the distance-from-home variable and the go-home macro.
    """

    energy_levels: int = 5
    bag_levels: int = 4
    history_levels: int = 5
    distance_levels: int = 5
    tick: int = 6
    meal: int = 100
    pick: int = 8
    least: int = 3
    home_penalty: float = 0.0
    home: bool = static(default=False)
    terrain: Terrain = static(default=Terrain())
    bag_size: int = static(default=8)
    diet_length: int = static(default=8)
    wait: int = static(default=5)
    full_energy: int = static(default=1000)
    start_energy: int = static(default=500)
    good_energy: tuple[int, int] = static(default=(200, 800))

    sizes: ClassVar = tuple(LEVELS)
    metric: ClassVar = "energy_in_range"
    threshold: ClassVar = 0.9
    draws: ClassVar = 1

    @classmethod
    def of_size(cls, size: int, preset: str = "lean", **options: Any) -> Self:
        """The world with one of the paper's state counts, `NewTies.sizes`."""
        if size not in LEVELS:
            raise ValueError(
                f"New Ties has no size {size}; the sizes are {', '.join(map(str, LEVELS))}"
            )
        if preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}; the presets are {', '.join(PRESETS)}")
        return cls(*LEVELS[size], **{**PRESETS[preset], **options})

    def check(self) -> None:
        check_count("energy_levels", self.energy_levels, 3, 1000)
        for name in ("bag_levels", "history_levels", "distance_levels", "pick", "least", "wait"):
            check_count(name, getattr(self, name), 1, 1000)
        for name in ("tick", "meal", "full_energy"):
            check_count(name, getattr(self, name), 0, 100_000)
        check_count("start_energy", self.start_energy, 0, self.full_energy)
        check_count("good_energy", self.good_energy, self.good_energy[0], self.full_energy)
        check_count("bag_size", self.bag_size, 1, 1000)
        check_count("diet_length", self.diet_length, 2, 30)
        check_range("home_penalty", self.home_penalty, 0)

    @property
    def spec(self) -> Spec:
        levels = {"energy": self.energy_levels}
        for name in ("bag", "history", "distance"):
            levels |= {f"{name}{kind}": getattr(self, f"{name}_levels") for kind in (0, 1)}
        if self.home:
            levels["home"] = HOME_LEVELS
        return Spec(tuple(levels), tuple(map(int, levels.values())), 6 + self.home)

    @property
    def structure(self) -> Structure:
        """The scopes of the paper's section 4.2."""
        names = self.spec.names
        parents = {name: (name,) for name in names} | {"energy": ("energy", "history0", "history1")}
        rewards = [("energy", "energy'"), ("home'",)][: 1 + self.home]
        return Structure(parents, rewards, [(name,) for name in names if "distance" not in name])

    def reset(self, noise: Array) -> tuple[Agent, TimeStep]:
        pose, empty = self.terrain.start, jnp.int32(0)
        agent = Agent(
            pose=jnp.int32(pose),
            memory=jnp.int32(self.terrain.look(np.array([pose], np.int32))[0]),
            energy=jnp.int32(self.start_energy),
            bag=(empty, empty),
            diet=jnp.int32(0x55555555 & (2**self.diet_length - 1)),
        )
        return agent, TimeStep(self.observe(agent))

    def step(self, state: Agent, action: Array, noise: Array) -> tuple[Agent, TimeStep]:
        kind = action & 1
        held = jnp.where(kind, state.bag[1], state.bag[0])
        plant = self._nearest(state, kind)[0]
        eats, collects = action < COLLECT, (action >= COLLECT) & (action < WAIT)
        picks, fed = collects & (plant >= 0), eats & (held > 0)

        stay = self.terrain.stay_route
        exploration = stay + 1 + sample_integer(noise[0], 8 * self.terrain.longest_exploration)
        route = jnp.where(action == GO_HOME, self.terrain.home_route, stay)
        route = jnp.where(collects | (action == EXPLORE), exploration, route)
        route = jnp.where(picks, plant, route)
        pose, seen, moves = jnp.asarray(walks(self.terrain))[state.pose, route]

        picked = jnp.where(picks, jnp.minimum(self.pick, self.bag_size - held), 0)
        in_place = jnp.where(action == WAIT, self.wait, jnp.maximum(picked, picks | eats))
        primitives = jnp.maximum(moves + in_place, self.least)

        half = self.diet_length // 2
        others = jnp.where(kind, self._eaten(state)[0], self._eaten(state)[1])
        gain = jnp.where(fed, jax.lax.div(self.meal * jnp.minimum(others, half), half), 0)
        # The meal comes first, so it meets the ceiling before the idles drain it.
        energy = jnp.minimum(state.energy + gain - self.tick, self.full_energy)
        energy = jnp.maximum(energy - (primitives - 1) * self.tick, 0)

        held = held + picked - fed
        agent = Agent(
            pose=pose,
            memory=state.memory | seen,
            energy=energy,
            bag=(jnp.where(kind, state.bag[0], held), jnp.where(kind, held, state.bag[1])),
            diet=jnp.where(fed, (state.diet << 1 | kind) & (2**self.diet_length - 1), state.diet),
        )
        in_range = (energy >= self.good_energy[0]) & (energy <= self.good_energy[1])
        metrics: dict[str, Any] = {
            "energy_in_range": in_range,
            "time_in_range": Weighted(in_range, primitives),
            "energy": energy / self.full_energy,
        }
        return agent, TimeStep(self.observe(agent), self._reward(state, agent), metrics=metrics)

    def observe(self, agent: Agent) -> Array:
        """The high-level variables of the paper's Table 2."""
        low, high = self.good_energy
        inner = 1 + _bin(agent.energy - low, self.energy_levels - 2, high - low + 1)
        energy = jnp.where(agent.energy > high, self.energy_levels - 1, inner)
        variables = [
            jnp.where(agent.energy < low, 0, energy),
            *(
                jax.lax.div(items * (self.bag_levels - 1) + self.bag_size - 1, self.bag_size)
                for items in agent.bag
            ),
            *(_bin(n, self.history_levels, self.diet_length + 1) for n in self._eaten(agent)),
            *(
                _bin(self._nearest(agent, kind)[1], self.distance_levels, self.terrain.span)
                for kind in (0, 1)
            ),
        ]
        if self.home:
            variables.append(self.home_level(agent))
        return jnp.stack(variables)

    def home_level(self, agent: Agent) -> Array:
        """Which fifth of the way from home the agent is in."""
        return _bin(self._from_home(agent), HOME_LEVELS, self.terrain.span)

    def _from_home(self, agent: Agent) -> Array:
        return take_rows(self.terrain.distance(self.terrain.home), agent.pose >> 3)

    def _eaten(self, agent: Agent) -> tuple[Array, Array]:
        ones = jax.lax.population_count(agent.diet)
        return self.diet_length - ones, ones

    def _nearest(self, agent: Agent, kind: Array | int) -> tuple[Array, Array]:
        """The route to the nearest remembered plant of a kind, or -1, and its distance."""
        bits = self.terrain.plants_per_kind
        memory = agent.memory >> kind * bits & (2**bits - 1)
        entry = ((agent.pose >> 3) * 2 + kind) << bits | memory
        route, distance = nearest_plants(self.terrain)
        return take_rows(route.ravel(), entry), take_rows(distance.ravel(), entry)

    def _reward(self, before: Agent, after: Agent) -> Array:
        """The paper's Table 1."""
        change = (after.energy - before.energy) / self.full_energy
        low, high = self.good_energy
        towards = jnp.where(after.energy < low, change, -change)
        outside = jnp.where(towards > 0, towards, -1.0)
        reward = jnp.where(
            (after.energy < low) | (after.energy > high), outside, change.clip(max=0)
        )
        return reward - self.home_penalty * self._from_home(after) / (self.terrain.span - 1)


def _bin(value: Array, levels: int, span: int) -> Array:
    return jax.lax.div(value * levels, span)
