"""A stage's numeric argument, from what the user wrote to its value on one step."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_rules.hyper import clock as clocks
from jaxopt_rules.hyper.decay import Decay
from jaxopt_rules.hyper.ranges import ANY, DECAY, NON_NEGATIVE, POSITIVE, Range
from jaxopt_rules.hyper.scaling import Scaled, ScaledDecay, ScaledRate
from jaxopt_rules.hyper.source import Source, read_source, source_of


@dataclass(frozen=True)
class Bounded:
    """A hyper-parameter whose range is not the usual `[0, inf)`."""

    value: Any
    allowed: Range


def decay(value: Any) -> Bounded:
    """Mark a rule's hyper-parameter as a decay: in `[0, 1)`, and a `Decay` inside the rule."""
    return Bounded(value, DECAY)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reading:
    """An argument at the present clock. Gates settle the minibatch size later."""

    value: Any
    valid: jax.Array | None
    reference: tuple[Any, ...] = ()
    scale: Callable[..., Any] | None = field(default=None, metadata={"static": True})

    def at(self, samples: jax.Array, dtype: Any) -> Any:
        value, reference = jax.tree.map(
            lambda scalar: jnp.asarray(scalar, dtype), (self.value, self.reference)
        )
        return value if self.scale is None else self.scale(value, samples, *reference)


def _scale_rate(value: jax.Array, samples: jax.Array, per: jax.Array, power: jax.Array) -> Any:
    return value * (samples / per) ** power


def _scale_decay(log: jax.Array, samples: jax.Array, per: jax.Array) -> Decay:
    return Decay.from_log(log * (samples / per))


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Argument:
    name: str
    written: Source | Scaled
    allowed: Range

    @classmethod
    def of(cls, name: str, value: Any) -> "Argument":
        allowed = NON_NEGATIVE
        if isinstance(value, Bounded):
            value, allowed = value.value, value.allowed
        if not isinstance(value, Scaled):
            return cls(name, source_of(name, value, allowed), allowed)
        if isinstance(value, ScaledDecay) != (allowed == DECAY):
            right = (
                "scaled_decay, half_life or time_constant" if allowed == DECAY else "scaled_rate"
            )
            raise ValueError(f"{name} cannot be {value!r}: scale it with {right}.")
        if isinstance(value, ScaledRate):
            source_of(name, value.source, allowed)
        return cls(name, value, allowed)

    @property
    def needs_samples(self) -> bool:
        source = self.written
        return isinstance(source, Scaled) or "samples" in getattr(source, "units", ())

    def read(self, clock: clocks.Clock) -> Reading:
        written = self.written
        if not isinstance(written, Scaled):
            encode: Callable[[Any], Any] = Decay.of if self.allowed == DECAY else _unchanged
            return Reading(*read_source(self.name, written, self.allowed, clock, encode))
        reference = [read_source("per", written.per, POSITIVE, clock, _unchanged)]
        scale: Callable[..., Any]
        if isinstance(written, ScaledDecay):
            allowed, encode, scale = written.allowed, written.to_log, _scale_decay
        else:
            assert isinstance(written, ScaledRate)
            allowed, encode, scale = self.allowed, _unchanged, _scale_rate
            reference.append(read_source("power", written.power, ANY, clock, _unchanged))
        value, valid = read_source(self.name, written.source, allowed, clock, encode)
        checks = [check for _, check in [(value, valid), *reference] if check is not None]
        valid = reduce(operator.and_, checks) if checks else None
        return Reading(value, valid, tuple(number for number, _ in reference), scale)


def checked(name: str, value: Any, allowed: Range = NON_NEGATIVE) -> Any:
    """`value`, checked under the name that the user wrote, before a stage takes it by another."""
    Argument.of(name, Bounded(value, allowed))
    return value


def is_zero(value: Any) -> bool:
    """Whether `value` is known to be zero, so that its stage can be left out."""
    return isinstance(value, int | float | np.number) and bool(value == 0)
