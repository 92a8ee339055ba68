"""Lets a 16-bit weight follow the float32 run, through a float32 master of it.

The master is the weight plus the remainder that rounding took from it. Kept as that sum, both it
and the weight are updated in place; a bare remainder needs a full-size temporary.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_rules.core.numerics import bound, choose, saturate, wide


def is_narrow(dtype: Any) -> bool:
    return dtype != wide(dtype)


def _round(value: jax.Array, dtype: Any) -> jax.Array:
    """`value` rounded to `dtype` and kept in float32. XLA may drop a pair of casts; this stays."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(value, info.nexp, info.nmant)
    if info.nexp == jnp.finfo(jnp.float32).nexp:
        return rounded
    # reduce_precision flushes subnormals, and most float16 updates are subnormal.
    unit = float(info.smallest_subnormal)
    subnormal = value + lax.stop_gradient(jnp.round(value / unit) * unit - value)
    return jnp.where(jnp.abs(value) < float(info.smallest_normal), subnormal, rounded)


@jax.jit
def exact_weight(weight: jax.Array, master: jax.Array) -> jax.Array:
    """A master that does not round to its weight is out of date: the user has set the weight."""
    visible = weight.astype(jnp.float32)
    return jnp.where(_round(master, weight.dtype) == visible, master, visible)


@jax.jit
def take_step(
    weight: jax.Array, master: jax.Array, step: jax.Array, is_open: Any
) -> tuple[jax.Array, jax.Array]:
    """The update that brings the weight to the new master, in its dtype; and that master."""
    dtype, largest = weight.dtype, float(jnp.finfo(weight.dtype).max)
    master = choose(is_open, saturate(exact_weight(weight, master) + step, largest=largest), master)
    update = _round(bound(_round(master, dtype) - weight.astype(jnp.float32), largest), dtype)
    return choose(is_open, update, -0.0).astype(dtype), master
