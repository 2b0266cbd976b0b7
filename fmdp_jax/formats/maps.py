"""Plain maps and Moving AI `.map` files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fmdp_jax.core.files import PathLike
from fmdp_jax.models.grid import MAX_CELLS, Grid

# Free characters, then blocking ones. A walker on land cannot enter water.
PLAIN, MOVING_AI = (".Gg", "#"), (".GgSs", "@OoTtWw")
HEADER = re.compile(r"(type|height|width)\s+(\S+)", re.IGNORECASE)

DEFAULT_MAP = """
..........
..........
..###..#..
....#..#..
....#..#..
.......#..
.##.......
.##..###..
.....#....
.....#...G
"""


def default_map(**options: Any) -> Grid:
    """The 10 × 10 map of the Z-learning experiments. `options` are fields of `Grid`."""
    return parse_map(DEFAULT_MAP, **options)


def read_map(path: PathLike, goals: Sequence[tuple[int, int]] = (), **options: Any) -> Grid:
    """A map file as a `Grid`. `goals`, each `(x, y)`, replace those drawn in it."""
    if Path(path).stat().st_size > 4 * MAX_CELLS:
        raise ValueError(f"{path} is too large; a map has at most {MAX_CELLS:,} cells")
    try:
        return parse_map(Path(path).read_text(encoding="utf-8-sig"), goals, **options)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_map(text: str, goals: Sequence[tuple[int, int]] = (), **options: Any) -> Grid:
    """A map from text: `.` is free, `#` a wall and `G` a goal; or in the Moving AI format."""
    lines = [(n, line.rstrip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    moving_ai = bool(lines and HEADER.fullmatch(lines[0][1].strip()))
    lines, width = _after_header(lines) if moving_ai else (lines, None)
    if not lines:
        raise ValueError("the map is empty")
    width = width or len(lines[0][1])
    if len(lines) * width > MAX_CELLS:
        raise ValueError(f"the map has {len(lines) * width:,} cells; the limit is {MAX_CELLS:,}")
    free, blocked = MOVING_AI if moving_ai else PLAIN
    for number, line in lines:
        if stray := re.search(f"[^{re.escape(free + blocked)}]", line):
            known = " ".join(dict.fromkeys((free + blocked).upper()))
            raise ValueError(
                f"line {number}, column {stray.end()}: unknown character {stray[0]!r}; use {known}"
            )
        if len(line) != width:
            raise ValueError(f"line {number} has {len(line)} cells, not {width}")
    cells = np.frombuffer("".join(line for _, line in lines).encode(), np.uint8).reshape(-1, width)
    drawn = np.isin(cells, list(b"" if moving_ai else b"Gg"))
    grid = Grid(np.isin(cells, list(free.encode())), drawn, **options)
    grid.check()
    return grid.with_goals(*goals) if len(goals) else grid


def _after_header(lines: list[tuple[int, str]]) -> tuple[list[tuple[int, str]], int]:
    header = {}
    for index, (number, line) in enumerate(lines):
        if line.strip().lower() == "map":
            rows = lines[index + 1 :]
            break
        if not (field := HEADER.fullmatch(line.strip())):
            raise ValueError(f"line {number}: expected type, height, width or map")
        header[field[1].lower()] = field[2]
    else:
        raise ValueError("the header has no 'map' line")
    for name in ("height", "width"):
        if not re.fullmatch("[1-9][0-9]{0,11}", header.get(name, "")):
            raise ValueError(f"the header needs a {name} that is a positive whole number")
    height, width = int(header["height"]), int(header["width"])
    if height * width > MAX_CELLS:
        raise ValueError(f"the map has {height * width:,} cells; the limit is {MAX_CELLS:,}")
    if len(rows) != height:
        raise ValueError(
            f"the header says height {height}, but {len(rows)} rows follow line {number}"
        )
    return rows, width
