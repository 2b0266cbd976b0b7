"""The geometry of New Ties: motion primitives and sight, and every walk tabulated from them."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fmdp_jax.core.checks import check_count

Cell = tuple[int, int]
Ints = NDArray[np.int32]

# With y up, a left turn is one place further along.
HEADINGS = ((1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1))
LEFT, RIGHT, FORWARD = 1, -1, 0
MAX_SIDE, MAX_PLANTS = 64, 8


@dataclasses.dataclass(frozen=True)
class Terrain:
    """A rectangle with two types of plant. A pose is `(y * width + x) * 8 + heading`."""

    width: int = 24
    height: int = 9
    home: Cell = (0, 4)
    plants: tuple[tuple[Cell, ...], tuple[Cell, ...]] = (
        ((1, 2), (2, 4), (0, 5), (1, 7)),
        ((22, 2), (21, 4), (23, 5), (22, 7)),
    )
    sight: int = 5
    longest_exploration: int = 8

    def __post_init__(self) -> None:
        check_count("width", self.width, 2, MAX_SIDE)
        check_count("height", self.height, 1, MAX_SIDE)
        check_count("sight", self.sight, 0, MAX_SIDE)
        check_count("longest_exploration", self.longest_exploration, 1, MAX_SIDE)
        check_count("the number of plant types", len(self.plants), 2, 2)
        check_count("the number of plants of a type", list(map(len, self.plants)), 1, MAX_PLANTS)
        for x, y in self.targets:
            check_count("the x of a plant or of home", x, 0, self.width - 1)
            check_count("the y of a plant or of home", y, 0, self.height - 1)

    @property
    def span(self) -> int:
        """One more than the greatest distance."""
        return max(self.width, self.height)

    @property
    def plants_per_kind(self) -> int:
        """How many bits of the memory map each kind has."""
        return max(map(len, self.plants))

    @property
    def targets(self) -> tuple[Cell, ...]:
        """Where the first routes lead: each plant, then home."""
        return (*self.plants[0], *self.plants[1], self.home)

    @property
    def home_route(self) -> int:
        return len(self.targets) - 1

    @property
    def stay_route(self) -> int:
        """The empty route. The explorations follow it, by heading and then by length."""
        return len(self.targets)

    @property
    def start(self) -> int:
        return (self.home[1] * self.width + self.home[0]) * 8

    def locate(self, pose: Ints) -> tuple[Ints, Ints, Ints]:
        """The x, y and heading of poses."""
        return pose // 8 % self.width, pose // 8 // self.width, pose % 8

    def move(self, pose: Ints, primitive: Ints) -> Ints:
        """Turn by 45 degrees or go forward; a move off the grid does nothing."""
        x, y, heading = self.locate(pose)
        dx, dy = np.array(HEADINGS)[heading].T
        inside = (x + dx >= 0) & (x + dx < self.width) & (y + dy >= 0) & (y + dy < self.height)
        ahead = np.where(inside, pose + (dy * self.width + dx) * 8, pose)
        return np.where(primitive == FORWARD, ahead, pose - heading + (heading + primitive) % 8)

    def look(self, pose: Ints) -> Ints:
        """The plants in the 90 degree cone of sight, one bit each."""
        x, y, heading = self.locate(pose)
        dx, dy = np.array(HEADINGS)[heading].T
        seen = np.zeros_like(pose)
        for kind, plants in enumerate(self.plants):
            for bit, (plant_x, plant_y) in enumerate(plants, kind * self.plants_per_kind):
                east, north = plant_x - x, plant_y - y
                in_cone = abs(east * dy - north * dx) <= east * dx + north * dy
                seen |= (in_cone & (np.maximum(abs(east), abs(north)) <= self.sight)) << bit
        return seen

    def distance(self, target: Cell) -> Ints:
        """The Chebyshev distance from every cell."""
        y, x = np.divmod(np.arange(self.width * self.height, dtype=np.int32), self.width)
        return np.maximum(abs(x - target[0]), abs(y - target[1]))

    def _routes(self, pose: Ints) -> Iterator[list[tuple[Ints, Ints]]]:
        """Each route as straight legs: a heading (-1 to skip the leg) and a number of moves."""
        x, y, _ = self.locate(pose)
        heading_of = np.full((3, 3), -1, np.int32)
        heading_of[tuple(np.transpose(HEADINGS))] = range(8)
        for target_x, target_y in self.targets:
            dx, dy = target_x - x, target_y - y
            diagonal = np.minimum(abs(dx), abs(dy))
            corner = (np.sign(dx) * diagonal, np.sign(dy) * diagonal)
            yield [
                (heading_of[np.sign(east), np.sign(north)], np.maximum(abs(east), abs(north)))
                for east, north in (corner, (dx - corner[0], dy - corner[1]))
            ]
        yield []
        for heading in range(8):
            for moves in range(1, self.longest_exploration + 1):
                yield [(np.full_like(pose, heading), np.full_like(pose, moves))]


@functools.cache
def nearest_plants(terrain: Terrain) -> tuple[Ints, Ints]:
    """By `[cell, kind, remembered plants]`: the nearest one's route, and its distance.

    A tie goes to the plant listed first. With none remembered they are -1 and `span - 1`.
    """
    routes, distances = [], []
    for kind, plants in enumerate(terrain.plants):
        away = np.stack([terrain.distance(plant) for plant in plants], axis=-1)
        remembered = np.arange(2**terrain.plants_per_kind)[:, None] >> np.arange(len(plants)) & 1
        known = np.where(remembered, away[:, None], terrain.span)
        route = known.argmin(axis=-1) + kind * len(terrain.plants[0])
        routes.append(np.where(remembered.any(axis=-1), route, -1))
        distances.append(known.min(axis=-1).clip(max=terrain.span - 1))
    return np.stack(routes, 1).astype(np.int32), np.stack(distances, 1).astype(np.int32)


@functools.cache
def walks(terrain: Terrain) -> Ints:
    """Run every route's primitives from every pose, so that a macro is one look-up.

    By `[pose, route]`: the final pose, the plants seen and the number of primitives.
    """
    poses = np.arange(terrain.width * terrain.height * 8, dtype=np.int32)
    sights = terrain.look(poses)
    moved = np.stack([terrain.move(poses, np.full_like(poses, p)) for p in (FORWARD, LEFT, RIGHT)])
    outcomes = []
    for legs in terrain._routes(poses):
        pose, seen, primitives = poses, np.zeros_like(poses), np.zeros_like(poses)
        for heading, moves in legs:
            while (busy := moves > 0).any():
                turn = (heading - pose) % 8
                primitive = np.select([turn == 0, turn <= 4], [FORWARD, LEFT], RIGHT)
                pose = np.where(busy, moved[primitive, pose], pose)
                seen = np.where(busy, seen | sights[pose], seen)
                primitives = primitives + busy
                moves = moves - (busy & (turn == 0))
        outcomes.append((pose, seen, primitives))
    return np.array(outcomes, np.int32).transpose(2, 0, 1).copy()
