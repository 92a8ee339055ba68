"""The clock: how far training has come, and what its last step used.

It is two arrays whatever the chain holds. Every buffer costs time on each call, and a fixed layout
lets a checkpoint survive the addition of a stage that has no memory.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxopt_rules.hyper import counter

UNITS = ("steps", "samples", "epochs")
COUNTS = (*UNITS, "skipped")
READINGS = ("applied", "learning_rate", "momentum", "grad_norm")

Clock = Mapping[str, jax.Array]


def start(dtype: DTypeLike) -> dict[str, jax.Array]:
    return {
        "counts": jnp.zeros((len(COUNTS), 2), jnp.uint32),
        "last": jnp.zeros(len(READINGS), dtype),
    }


def precision(clock: Clock) -> np.dtype:
    """The dtype of all scalar work."""
    return jax.dtypes.canonicalize_dtype(clock["last"].dtype)


@jax.jit(static_argnames="name")
def count(clock: Clock, name: str) -> jax.Array:
    return clock["counts"][..., COUNTS.index(name), :]


def as_number(name: str, words: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A count as JAX code can use it. Only samples outgrow int32."""
    return counter.to_float(words, dtype) if name == "samples" else counter.to_int32(words)


def advance(
    clock: Clock,
    *,
    stepped: ArrayLike | None,
    samples: jax.Array | None,
    epoch_end: ArrayLike | None,
    skipped: ArrayLike | None,
    readings: Mapping[str, Any],
) -> dict[str, jax.Array]:
    """The clock after one call. Only a call that `stepped`, as `None` does, moves the readings."""
    # With no gate the old readings go unread, and constant ones need no kernel at all.
    last = jnp.zeros_like(clock["last"]) if stepped is None else clock["last"]
    stepped = True if stepped is None else stepped
    # Selects against constant masks fuse into one kernel; stacking scalars takes several.
    row, word = np.indices((len(COUNTS), 2))
    ticks: Any = np.zeros(row.shape, bool)
    for name, tick in {"steps": stepped, "epochs": epoch_end, "skipped": skipped}.items():
        if tick is not None:
            ticks = ticks | (tick & ((row == COUNTS.index(name)) & (word == 0)))
    increments = ticks.astype(np.uint32)
    if samples is not None:
        increments = jnp.where(stepped & (row == COUNTS.index("samples")), samples, increments)

    position = np.arange(len(READINGS))
    for name, value in readings.items():
        changes = (position == READINGS.index(name)) & (name == "applied" or stepped)
        last = lax.select(changes, lax.full_like(last, value), last)
    return {"counts": counter.add(clock["counts"], increments), "last": last}
