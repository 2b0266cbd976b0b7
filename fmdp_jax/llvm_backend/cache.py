"""Machine code on disk. A cache that is damaged or cannot be written only costs a compilation."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import platformdirs

MAX_CACHE_BYTES = 2**28
CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """It lies in JAX's compilation cache, if that is a local directory."""
    root = jax.config.jax_compilation_cache_dir
    is_local = root and "://" not in root
    return Path(root if is_local else platformdirs.user_cache_dir("fmdp-jax"), "kernels")


def read_or_create(key: str, create: Callable[[], bytes]) -> bytes:
    if not jax.config.jax_enable_compilation_cache:
        return create()
    path = get_cache_directory() / f"{key}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:CHECKSUM_BYTES] == _compute_checksum(key, code := stored[CHECKSUM_BYTES:]):
            with contextlib.suppress(OSError):
                path.touch()
            return code
    code = create()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".kernel", delete=False) as file:
            file.write(_compute_checksum(key, code) + code)
        Path(file.name).replace(path)
        _evict_least_recent(path.parent)
    return code


def _compute_checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _evict_least_recent(directory: Path) -> None:
    entries = [(path, path.stat()) for path in directory.glob("*.kernel")]
    total_bytes = 0
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        total_bytes += status.st_size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
