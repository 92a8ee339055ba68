"""Random bits as a keyed hash of each entry's position.

XLA fuses such a hash into the kernel that uses it. With `jax.random`, Threefry is stored as a
full-size temporary, and Philox is half as fast as this and fails on a mesh in jax 0.10.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rules.core.rows import Present
from jaxopt_rules.hyper import counter
from jaxopt_rules.hyper.ranges import Traced

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


@dataclass(frozen=True)
class Seed:
    """A user's key, as uint32 words."""

    words: tuple[int, ...] | Traced

    @classmethod
    def of(cls, key: Any) -> "Seed":
        """From an integer, a typed key or a raw one. `0` and `jax.random.key(0)` agree."""
        array = key if isinstance(key, jax.Array) else np.asarray(key)
        # A key that is known now must not turn into a tracer just because a caller is tracing.
        with jax.ensure_compile_time_eval():
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) and not array.shape:
                array = jax.random.key_data(key)
            elif not jnp.issubdtype(array.dtype, jnp.integer) or array.shape not in [
                (),
                (2,),
                (4,),
            ]:
                raise TypeError(f"key must be an integer or one PRNG key, not {key!r}.")
            elif not array.shape:
                array = counter.of(array)[::-1]
        if isinstance(array, jax.core.Tracer):
            return cls(Traced(array.astype(jnp.uint32)))
        return cls(tuple(np.asarray(array).astype(np.uint32).tolist()))

    def read(self, clock: Any) -> Any:
        return (
            self.words.array if isinstance(self.words, Traced) else np.array(self.words, np.uint32)
        )


def words_of(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], "<u4")


def _mix(word: jax.Array) -> jax.Array:
    """A bijection in which every bit moves every other; constants from Wellons's lowbias32."""
    word = (word ^ (word >> 16)) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    return word ^ (word >> 16)


Stream = tuple[Any, Any]


@jax.jit
def fold(stream: Stream, *words: Any) -> Stream:
    """A stream that is unrelated to `stream`, and to that of any other `words`."""
    first, second = (jnp.asarray(word, jnp.uint32) for word in stream)
    for word in words:
        first = _mix(first + jnp.asarray(word).astype(jnp.uint32) + _GOLDEN_RATIO) ^ second
        second = _mix(second + first)
    return first, second


def positions(shape: tuple[int, ...], rows: Present | None) -> jax.Array:
    """Each entry's row-major index in its leaf, built with no reshape so that it shards freely."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis in range(len(shape)):
        along = lax.broadcasted_iota(jnp.uint32, shape, axis)
        if rows is not None and axis == 0:
            along = lax.broadcast_in_dim(rows.indices.astype(jnp.uint32), shape, (0,))
        index += along * np.uint32(math.prod(shape[axis + 1 :]) % counter.WORD)
    return index


def dither(step: Any, index: jax.Array) -> jax.Array:
    """Cheaper bits for rounding, which needs only that each entry's are fresh on every step."""
    return _mix(index + (step + 1) * _GOLDEN_RATIO)


def bits(stream: Stream, index: jax.Array) -> jax.Array:
    return _mix(_mix(index + stream[0]) ^ stream[1])


def normal(stream: Stream, index: jax.Array, dtype: Any) -> jax.Array:
    """The same float32 draw whatever `dtype` is."""
    odd = (bits(stream, index).astype(jnp.int32) >> 7) | 1
    uniform = odd.astype(jnp.float32) * 2.0**-24
    return (math.sqrt(2) * lax.erf_inv(uniform)).astype(dtype)
