"""A decay rate, held so that `1 - decay` keeps its digits however near 1 it is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Stands for log(0). Infinity itself would put NaN into derivatives.
LOG_OF_ZERO = -1e20


def namespace(value: Any) -> Any:
    """NumPy for Python numbers, so that their arithmetic is done in float64."""
    return jnp if isinstance(value, jax.Array) else np


def logarithm(value: Any) -> Any:
    xp = namespace(value)
    return xp.where(value > 0, xp.log(xp.where(value > 0, value, 1.0)), LOG_OF_ZERO)


class Decay(NamedTuple):
    """This step's decay: its `value`, the `rest` (`1 - value`) and its `log`."""

    value: Any
    rest: Any
    log: Any

    @classmethod
    def of(cls, value: Any) -> "Decay":
        return cls(value, 1 - value, logarithm(value))

    @classmethod
    def from_log(cls, log: jax.Array) -> "Decay":
        return cls(jnp.exp(log), -jnp.expm1(log), log)

    def fade(self, old: Any) -> Any:
        """`decay * old`."""
        return old - self.rest * old

    def blend(self, old: Any, new: Any) -> Any:
        """`decay * old + (1 - decay) * new`."""
        return self.fade(old) + self.rest * new

    def blend_square(self, old: Any, new: Any) -> Any:
        """`decay * old + (1 - decay) * new**2`."""
        return self.fade(old) + (self.rest * new) * new
