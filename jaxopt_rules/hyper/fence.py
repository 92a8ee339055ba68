"""Identities that steer what XLA computes once and what it computes again."""

from typing import Any

import jax
from jax import lax


@jax.jit
def computed_once(value: jax.Array) -> jax.Array:
    """`value`, unchanged.

    XLA copies cheap work, a whole schedule even, into every kernel that uses the result, which
    doubles the time to compile. It never copies a division, so this divides by a 1 that it cannot
    see through. `lax.optimization_barrier` is gone before XLA:CPU fuses.
    """
    if value.dtype == bool:
        return computed_once(value.astype(float)) > 0
    return lax.div(value, lax.select(value != value, value, lax.full_like(value, 1)))


def afresh(*operands: Any, copy: int = 1) -> tuple[Any, ...]:
    """The same values, which XLA takes for new ones, and for others with each `copy`.

    XLA:CPU stores, at full size, any result that a sum shares with another reader: a cast, even a
    broadcast scalar. Whatever is computed from these alone is fused into the sum instead.
    """
    for _ in range(copy):
        operands = lax.optimization_barrier(operands)
    return operands
