"""Arithmetic that stays finite at zero, in its derivatives too."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.custom_jvp
def safe_divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """`numerator / denominator`, and 0 where the denominator is 0."""
    return numerator / jnp.where(denominator == 0, jnp.inf, denominator)


@safe_divide.defjvp
def _safe_divide_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule squares the denominator, which underflows for a small eps.
    quotient = safe_divide(*primals)
    return quotient, safe_divide(tangents[0] - quotient * tangents[1], primals[1])


@jax.custom_jvp
def safe_sqrt(value: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0."""
    return jnp.sqrt(value)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    root = safe_sqrt(*primals)
    return root, safe_divide(tangents[0], 2 * root)


@contextmanager
def usual_promotion() -> Iterator[None]:
    """A user may have made JAX strict about ranks or dtypes, for the sake of their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def wide(dtype: Any) -> np.dtype:
    """The dtype in which a leaf's state is kept and its arithmetic done."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def cast(array: jax.Array, dtype: Any) -> jax.Array:
    """A float in `dtype`; any other array as it is."""
    return array.astype(dtype) if array.dtype != dtype and is_float(array) else array


def bound(value: jax.Array, limit: Any) -> jax.Array:
    """Clamp to `[-limit, limit]`; NaN stays NaN."""
    limit = np.asarray(limit, value.dtype)
    return lax.clamp(-limit, value, limit)


def saturate(value: jax.Array, signed: bool = True, largest: Any = None) -> jax.Array:
    """Infinities become the largest finite numbers; NaN stays NaN."""
    # Not a clamp: XLA recomputes a one-operand result in every kernel that reads it. Each of those
    # would then read the old state, which could no longer be updated in place.
    largest = np.asarray(largest or jnp.finfo(value.dtype).max, value.dtype)
    floored = lax.max(value, -largest) if signed else value
    return lax.select(lax.gt(value, largest), lax.full_like(value, largest), floored)


def both(first: Any, second: Any) -> Any:
    """`and` for conditions. `None` is one that always holds, and stays free across `jit`."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def either(first: Any, second: Any) -> Any:
    """`or` for events. `None` is one that never happens."""
    if first is None or second is None:
        return second if first is None else first
    return first | second


def choose(flag: Any, new: Any, old: Any) -> Any:
    return new if flag is None else jnp.where(flag, new, old)


def product(value: jax.Array, factor: jax.Array | None) -> jax.Array:
    return value if factor is None else value * factor
