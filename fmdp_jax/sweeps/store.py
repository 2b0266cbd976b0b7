"""The results folder. `docs/results.md` describes its format."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from fmdp_jax.core.files import UNFINISHED, PathLike, read_arrays, write_arrays, write_text
from fmdp_jax.sweeps.batching import digest
from fmdp_jax.sweeps.cells import Label
from fmdp_jax.sweeps.segments import Record

FORMAT = 1
MANIFEST = "sweep.json"

log = logging.getLogger("fmdp_jax")


@dataclasses.dataclass(frozen=True)
class Configuration:
    """All that decides a sweep's results, but for the seeds.

    Attributes:
        axes: The name and labels of each axis over cells: `env`, `learner`, then the grid's.
        logged: The step that closes each window.
        metric, threshold: What is reported by default.
        scores: The metrics that are errors measured at a moment, not averages over steps.
        cells: Each cell's `env` and `learner` settings, its `fingerprint` and its `backend`, in
            row-major order.
    """

    axes: list[tuple[str, list[Label]]]
    logged: list[int]
    metric: str
    threshold: float | None
    scores: list[str]
    cells: list[dict[str, Any]]

    @property
    def identity(self) -> str:
        return digest(json.dumps(dataclasses.asdict(self)))

    @property
    def backend(self) -> str:
        """That of every cell, or "mixed". A cell that names none ran on XLA."""
        backends = {cell.get("backend", "xla") for cell in self.cells}
        return backends.pop() if len(backends) == 1 else "mixed"

    def difference(self, stored: Configuration) -> str:
        for name, ours, theirs in (
            ("steps", self.logged[-1], stored.logged[-1]),
            ("logged steps", len(self.logged), len(stored.logged)),
            ("axes", list(dict(self.axes)), list(dict(stored.axes))),
            *((name, labels, dict(stored.axes).get(name)) for name, labels in self.axes),
            ("backend", self.backend, stored.backend),
            *(
                (name, value, other[role].get(name))
                for cell, other in zip(self.cells, stored.cells, strict=False)
                for role in ("env", "learner")
                for name, value in cell[role].items()
            ),
        ):
            if ours != theirs:
                return f"{name}: {theirs} there, {ours} here"
        return "the code or data of an environment or learner, or the version of JAX or fmdp-jax"


class Store:
    """A folder of finished parts and of checkpoints, for one configuration."""

    def __init__(self, folder: PathLike, configuration: Configuration) -> None:
        self.folder, self.configuration = Path(folder), configuration
        self.identity = configuration.identity

    @contextlib.contextmanager
    def claim(self, seeds: Sequence[int]) -> Iterator[None]:
        """Hold the folder against other processes, and record this sweep in it."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"{self.folder} is a file, not a folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / ".lock")
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=0)
        if not lock.is_locked:
            log.warning("waiting for another process to finish with %s", self.folder)
            lock.acquire()
        try:
            self._register(seeds)
            for kind in ("parts", "checkpoints"):
                for draft in self.folder.glob(f"{kind}/*{UNFINISHED}"):
                    draft.unlink()
            yield
        finally:
            lock.release()

    def paths(self, kind: str) -> list[Path]:
        return sorted(self.folder.glob(f"{kind}/*.npz"))

    def salvage(self, kind: str) -> Iterator[Record]:
        """The sound records of a kind. Damaged ones are named and set aside."""
        for path in self.paths(kind):
            try:
                yield self.read(path)
            except ValueError as error:
                log.warning("%s; its runs will be recomputed", error)
                path.replace(path.with_suffix(".damaged"))

    def read(self, path: Path) -> Record:
        arrays = read_arrays(path)
        contents = {*arrays.pop("contents", ["contents"])}
        if contents != set(arrays) or arrays["identity"] != self.identity:
            raise ValueError(f"{path} is damaged or belongs to another sweep")
        groups: dict[str, dict[str, np.ndarray]] = {"metrics": {}, "state": {}}
        for key, array in arrays.items():
            group, _, name = key.partition("/")
            groups.get(group, {})[name] = array
        return Record(
            arrays["runs"],
            int(arrays["step"]),
            groups["metrics"],
            arrays["diverged"],
            arrays["open_return"],
            [groups["state"][str(index)] for index in range(len(groups["state"]))],
        )

    def write(self, record: Record) -> None:
        arrays = {
            "identity": self.identity,
            **{key: getattr(record, key) for key in ("runs", "step", "diverged", "open_return")},
            **{f"metrics/{name}": values for name, values in record.metrics.items()},
            **{f"state/{index}": leaf for index, leaf in enumerate(record.state)},
        }
        path = self._path("checkpoints" if record.state else "parts", record)
        write_arrays(path, arrays | {"contents": list(arrays)})
        if not record.state:
            self.drop_checkpoint(record)

    def drop_checkpoint(self, record: Record) -> None:
        self._path("checkpoints", record).unlink(missing_ok=True)

    def _path(self, kind: str, record: Record) -> Path:
        return self.folder / kind / f"{digest(record.runs)}.npz"

    def _register(self, seeds: Sequence[int]) -> None:
        if (self.folder / MANIFEST).exists():
            stored, manifest = read_manifest(self.folder)
            if stored.identity != self.identity:
                raise ValueError(
                    f"{self.folder} holds a different sweep "
                    f"({self.configuration.difference(stored)}); it is unchanged and still opens "
                    "with load or report, so choose another directory for this one"
                )
            if set(seeds) <= set(manifest["seeds"]):
                return
        else:
            for path in self.paths("parts") + self.paths("checkpoints"):
                self.read(path)
            packages = ("fmdp-jax", "jax", "jaxlib", "llvmlite", "numpy", "optax")
            manifest = {
                "format": FORMAT,
                "versions": {name: importlib.metadata.version(name) for name in packages}
                | {"python": platform.python_version()},
                "devices": [device.device_kind for device in jax.local_devices()],
                "configuration": dataclasses.asdict(self.configuration),
                "seeds": [],
            }
        manifest["seeds"] = sorted({*manifest["seeds"], *seeds})
        write_text(self.folder / MANIFEST, json.dumps(manifest, indent=1))


def read_manifest(folder: PathLike) -> tuple[Configuration, dict[str, Any]]:
    path = Path(folder) / MANIFEST
    if not path.is_file():
        raise ValueError(f"{folder} holds no results: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] == FORMAT:
            manifest["seeds"] = list(map(int, manifest["seeds"]))
            return Configuration(**manifest["configuration"]), manifest
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged; delete it and repeat the sweep, which keeps the finished runs"
        ) from error
    raise ValueError(f"{path} has format {manifest['format']}; upgrade fmdp-jax to read it")
