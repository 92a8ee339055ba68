"""Lets a 16-bit weight follow the float32 run, by keeping what rounding took from it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rules.core.numerics import bound, choose, wide

_EXPONENT_BITS = np.uint32(0x7F800000)


def is_narrow(dtype: Any) -> bool:
    return dtype != wide(dtype)


def _has_own_subnormals(dtype: Any) -> bool:
    return jnp.finfo(dtype).nexp < jnp.finfo(jnp.float32).nexp


def _round(value: jax.Array, dtype: Any) -> jax.Array:
    """`value` rounded to `dtype` and kept in float32. XLA may drop a pair of casts; this stays."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(value, info.nexp, info.nmant)
    if not _has_own_subnormals(dtype):
        return rounded
    # reduce_precision flushes subnormals, and most float16 updates are subnormal.
    unit = float(info.smallest_subnormal)
    subnormal = value + lax.stop_gradient(jnp.round(value / unit) * unit - value)
    return jnp.where(jnp.abs(value) < float(info.smallest_normal), subnormal, rounded)


def _spacing(value: jax.Array, dtype: Any) -> jax.Array:
    info = jnp.finfo(dtype)
    power = (lax.stop_gradient(value).view(jnp.uint32) & _EXPONENT_BITS).view(jnp.float32)
    if _has_own_subnormals(dtype):
        power = jnp.maximum(power, float(info.smallest_normal))
    return power * float(info.eps)


def _trusted(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """A remainder too large for its weight belongs to a value that the user has overwritten."""
    fits = jnp.abs(remainder) <= _spacing(weight.astype(jnp.float32), weight.dtype)
    return jnp.where(fits, remainder, 0)


@jax.jit
def exact_weight(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    return weight.astype(jnp.float32) + _trusted(weight, remainder)


@jax.jit
def round_update(
    weight: jax.Array, remainder: jax.Array, step: jax.Array, is_open: Any
) -> tuple[jax.Array, jax.Array]:
    """The update in the weight's dtype, and what the weight will still lack once it is added."""
    dtype, largest, visible = (
        weight.dtype,
        float(jnp.finfo(weight.dtype).max),
        weight.astype(jnp.float32),
    )
    target = bound(exact_weight(weight, remainder) + step, largest)
    update = _round(bound(_round(target, dtype) - visible, largest), dtype)
    lacking = target - _round(bound(visible + update, largest), dtype)
    return choose(is_open, update, -0.0).astype(dtype), choose(is_open, lacking, remainder)
