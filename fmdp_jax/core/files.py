"""Files that are either whole or absent, whatever interrupts their writing."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

UNFINISHED = ".unfinished"

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[IO[bytes]]:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}{UNFINISHED}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def save_figure(figure: Any, path: Path) -> Path:
    with atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:])
    return path


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    with atomic(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    """Every array of an `.npz` file, each checked against its CRC."""
    with open(path, "rb") as file:
        try:
            if broken := zipfile.ZipFile(file).testzip():
                raise ValueError(f"{broken} fails its checksum")
            return dict(np.lib.npyio.NpzFile(file))
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{path} is damaged or not an .npz of arrays ({error})") from error
