"""Euclidean norms that survive overflow and cost one pass."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rules.core.numerics import product, safe_divide, safe_sqrt, saturate
from jaxopt_rules.core.sharding import Axes, may_be_split
from jaxopt_rules.hyper.fence import afresh, computed_once

# Smaller arrays are joined first: one kernel each would cost more than their arithmetic.
_SMALL = 4096
_JOINED_AT_ONCE = 32
# Below this many entries a second pass is cheaper than a branch round it.
_WORTH_A_BRANCH = 2**16


def _shrink(dtype: Any) -> float:
    """A power of two after which 2**47 of the largest numbers can be squared and summed.

    Hide it with `afresh` before squaring, or XLA may square it first, which gives zero.
    """
    return 2.0 ** -(jnp.finfo(dtype).maxexp * 11 // 16)


class Clip(NamedTuple):
    """Multiplication by `factor`, after a `_shrink` where the two together would underflow."""

    factor: jax.Array
    shrinks: jax.Array

    def __call__(self, array: jax.Array) -> jax.Array:
        shrink = _shrink(self.factor.dtype)
        return (jnp.where(self.shrinks, array * shrink, array) * self.factor).astype(array.dtype)


class Norm(NamedTuple):
    """The norm is `root`, or `root / _shrink` if `huge`. It is finite just when all entries are."""

    root: jax.Array
    huge: jax.Array

    @property
    def value(self) -> jax.Array:
        return saturate(jnp.where(self.huge, self.root / _shrink(self.root.dtype), self.root))

    def clip(self, max_norm: jax.Array) -> Clip:
        limit = jnp.where(self.huge, max_norm * _shrink(self.root.dtype), max_norm)
        over = self.root >= limit
        factor = safe_divide(jnp.where(over, max_norm, 1), jnp.where(over, self.root, 1))
        return Clip(factor, computed_once(over & self.huge))


class Part(NamedTuple):
    """Arrays that are split over the same `axes` and wait for the same `factor`."""

    arrays: Sequence[jax.Array]
    axes: Axes = ()
    factor: jax.Array | None = None


def norm(parts: Sequence[Part], dtype: Any) -> Norm:
    roots = []
    for part in parts:
        sums = _sums_of_squares(part.arrays, dtype)
        sums = lax.psum(sums, part.axes) if part.axes else sums
        roots.append(product(safe_sqrt(sums), part.factor))
    plain, shrunk = reduce(jnp.hypot, roots) if roots else jnp.zeros(2, dtype)
    huge = ~jnp.isfinite(plain)
    return Norm(jnp.where(huge, shrunk, plain), huge)


def _sums_of_squares(arrays: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """Two numbers: the sum of the squares, and that of the shrunk squares."""
    large: list[jax.Array] = []
    small: dict[Any, list[jax.Array]] = defaultdict(list)
    for array in arrays:
        (large if array.size > _SMALL or may_be_split(array) else small[array.dtype]).append(array)
    sums = [
        _sums_of_small(alike[start : start + _JOINED_AT_ONCE], dtype)
        for alike in small.values()
        for start in range(0, len(alike), _JOINED_AT_ONCE)
    ]
    if large:
        sums.append(jnp.stack(_sums_of_large(large, dtype)))
    return reduce(operator.add, sums)


@jax.jit(static_argnums=1)
def _sums_of_small(arrays: list[jax.Array], dtype: Any) -> jax.Array:
    joined = lax.concatenate([lax.reshape(array, (array.size,)) for array in arrays], 0)
    (scales,) = afresh(np.array([[1], [_shrink(dtype)]], dtype))
    return jnp.sum(jnp.square(joined.astype(dtype)[None] * scales), axis=1)


def _sums_of_large(arrays: list[jax.Array], dtype: Any) -> tuple[jax.Array, jax.Array]:
    plain, second_pass = _total(arrays, dtype, False), partial(_total, arrays, dtype, True)
    if sum(array.size for array in arrays) < _WORTH_A_BRANCH or any(map(may_be_split, arrays)):
        return plain, second_pass()

    def only_on_overflow() -> jax.Array:
        (scale,) = afresh(np.asarray(_shrink(dtype), dtype))
        return lax.cond(jnp.isinf(plain), second_pass, lambda: jnp.square(safe_sqrt(plain) * scale))

    # An accelerator takes both sums in one pass, and would stall on a branch.
    return plain, lax.platform_dependent(cpu=only_on_overflow, default=second_pass)


@jax.jit(static_argnums=(1, 2))
def _sum_of_squares(array: jax.Array, dtype: Any, shrunk: bool) -> jax.Array:
    if not shrunk and array.dtype == dtype:
        return jnp.sum(jnp.square(array))
    array, scale = afresh(array, np.asarray(_shrink(dtype), dtype), copy=1 + shrunk)
    return jnp.sum(jnp.square(array.astype(dtype) * scale if shrunk else array.astype(dtype)))


@jax.jit(static_argnums=(1, 2))
def _total(arrays: list[jax.Array], dtype: Any, shrunk: bool) -> jax.Array:
    return reduce(operator.add, (_sum_of_squares(array, dtype, shrunk) for array in arrays))
