"""Keeps scalar work out of the kernels that run on arrays."""

import jax
from jax import lax


@jax.jit
def computed_once(scalar: jax.Array) -> jax.Array:
    """`scalar`, unchanged.

    XLA copies cheap scalar work, a whole schedule even, into every kernel that uses the result,
    which doubles the time to compile. It never copies a division, so this divides by a 1 that it
    cannot see through. `lax.optimization_barrier` is gone before XLA:CPU fuses.
    """
    if scalar.dtype == bool:
        return computed_once(scalar.astype("float32")) > 0
    return lax.div(scalar, lax.select(scalar != scalar, scalar, lax.full_like(scalar, 1)))
