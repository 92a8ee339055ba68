"""Exact 64-bit counts as two uint32 words, low then high: JAX has no int64 by default."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

WORD = 2**32


def of(count: Any) -> Any:
    """Split whole numbers into words along a new last axis; negative ones in two's complement."""
    if not isinstance(count, jax.Array):
        exact = np.asarray(count).astype(np.int64)
        return np.stack([exact, exact >> 32], axis=-1).astype(np.uint32)
    if jnp.issubdtype(count.dtype, jnp.floating):
        whole = jnp.round(count.astype(jnp.promote_types(count.dtype, jnp.float32)))
        high = jnp.floor(whole / float(WORD))
        low = whole - high * float(WORD)
    else:
        low, high = count, (count >> 16) >> 16
    return jnp.stack([low.astype(jnp.uint32), high.astype(jnp.uint32)], axis=-1)


@jax.jit
def add(first: jax.Array, second: jax.Array) -> jax.Array:
    total = first + second
    carry = total[..., :1] < first[..., :1]
    return total + (carry & np.array([False, True]))


def subtract(first: jax.Array, second: jax.Array) -> jax.Array:
    return ~add(~first, second)


def sum_across(words: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Add one count over devices. Halves of the low word leave room for the carries."""
    low, high = words
    bottom, middle, top = lax.psum(jnp.stack([low & 0xFFFF, low >> 16, high]), axes)
    return add(jnp.stack([bottom, top]), jnp.stack([middle << 16, middle >> 16]))


def _signed_words(words: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    signed = jnp.asarray(words).astype(jnp.int32)
    low, high = signed[..., 0], signed[..., 1]
    return low, high, high == low >> 31


@jax.jit
def at_least(words: jax.Array, bound: jax.Array) -> jax.Array:
    high, bound_high = _signed_words(words)[1], _signed_words(bound)[1]
    return (high > bound_high) | ((high == bound_high) & (words[..., 0] >= bound[..., 0]))


@jax.jit
def to_int32(words: jax.Array) -> jax.Array:
    """Saturates, so that a schedule never sees time run backwards."""
    low, high, fits = _signed_words(words)
    return jnp.where(fits, low, (high >> 31) ^ np.iinfo(np.int32).max)


@jax.jit(static_argnames="dtype")
def to_float(words: jax.Array, dtype: DTypeLike) -> jax.Array:
    low, high, fits = _signed_words(words)
    large = high.astype(dtype) * float(WORD) + words[..., 0].astype(dtype)
    return jnp.where(fits, low.astype(dtype), large)


def to_numpy(words: ArrayLike) -> Any:
    wide = np.asarray(words).astype(np.int64)
    return (wide[..., 1] << 32) | wide[..., 0]
