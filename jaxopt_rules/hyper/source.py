"""Reads a number, a tracer or a schedule at the present clock."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rules.hyper import clock as clocks
from jaxopt_rules.hyper.fence import computed_once
from jaxopt_rules.hyper.ranges import Number, Range, Traced, number
from jaxopt_rules.hyper.schedules import Piecewise, Schedule, schedule

Source = Number | Schedule

# Rounding can leave a schedule that ends at its lower bound just beneath it.
_ROUNDING_SLACK = 1e-5


def source_of(name: str, value: Any, allowed: Range) -> Source:
    """Check as much of `value` as is known before it runs."""
    if not callable(value):
        return number(name, value, allowed)
    curve = value if isinstance(value, Schedule) else schedule(value)
    for level in curve.levels() or ():
        number(name, level, allowed)
    return curve


def read_source(
    name: str, source: Source, allowed: Range, clock: clocks.Clock, encode: Callable[[Any], Any]
) -> tuple[Any, jax.Array | None]:
    """`encode(value)`, and whether the value is in range where only the run can tell.

    Python numbers reach `encode` unrounded, so a decay of `1 - 1e-9` survives float32.
    """
    dtype = clocks.precision(clock)
    if isinstance(source, Schedule):
        positions, levels = source.positions(clock), source.levels()
        if levels and not any(isinstance(level, Traced) for level in levels):
            if not isinstance(source, Piecewise):
                return encode(computed_once(source.at(positions, dtype))), None
            piece, tables = source.piece(positions), encode(np.array(levels))
            return jax.tree.map(lambda table: jnp.asarray(table, dtype)[piece], tables), None
        value = source.at(positions, dtype)
        on_device = isinstance(value, jax.Array) and not value.shape
        source = Traced(value) if on_device else number(name, value, allowed)
    if not isinstance(source, Traced):
        return encode(source), None
    value, valid = _check_at_run_time(source.array, allowed, dtype)
    return encode(value), valid


@jax.jit(static_argnums=(1, 2))
def _check_at_run_time(value: jax.Array, allowed: Range, dtype: Any) -> tuple[jax.Array, Any]:
    value = value.astype(dtype)
    rounded_under = (value < allowed.low) & (value > allowed.low - _ROUNDING_SLACK)
    value = computed_once(jnp.where(rounded_under, allowed.low, value))
    return value, allowed.holds(value)
