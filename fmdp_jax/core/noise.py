"""Random numbers as a pure function of seed, stream and step."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p


class Stream(enum.IntEnum):
    """Separate streams give every learner the same environment noise under the same seed."""

    RESET = 0
    STEP = 1
    ACT = 2
    UPDATE = 3


def draw_noise(owner: Any, seed: Any, stream: Stream, step: Any, episode: Any = 0) -> Array:
    """What `owner` is given: a key, or as many uniform numbers as it `draws`."""
    draw_count = getattr(owner, "draws", None)
    if draw_count is None:
        words = _hash_counter(episode, seed, step, np.uint32(stream))
        return jax.random.wrap_key_data(jnp.stack(words), impl="threefry2x32")
    return draw_uniforms(draw_count, seed, stream, step, episode)


def draw_uniforms(count: int, seed: Any, stream: Stream, step: Any, episode: Any = 0) -> Array:
    counters = np.arange(count, dtype=np.uint32) * len(Stream) + int(stream)
    return (_hash_counter(episode, seed, step, counters)[0] >> 8).astype(jnp.float32) * 2.0**-24


@jax.jit
def _hash_counter(episode: Any, seed: Any, step: Any, counters: Any) -> list[Array]:
    """Threefry-2x32 of the counter (step, counters) under the key (episode, seed)."""
    # The primitive needs both words of the key to have the same batch axes under `vmap`.
    key = jnp.stack([episode, seed]).astype(jnp.uint32)
    operands = jnp.broadcast_arrays(*key, jnp.asarray(step, jnp.uint32), counters)
    words: list[Array] = threefry2x32_p.bind(*operands)
    return words
