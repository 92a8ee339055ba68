"""CNTK's schedules: lists of pieces, with a reference minibatch size."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxopt_rules.hyper.ranges import DECAY, NATURAL, NON_NEGATIVE, Range, whole_number
from jaxopt_rules.hyper.scaling import scaled_decay, time_constant
from jaxopt_rules.hyper.schedules import piecewise, schedule
from jaxopt_rules.hyper.source import source_of


@dataclass(frozen=True)
class ParameterSchedule:
    """`minibatch_size` is the size for which the values are stated; 0 means any minibatch."""

    values: Any
    minibatch_size: int | None = None
    epoch_size: int | None = None
    is_time_constant: bool = False
    start: int = 0

    def __post_init__(self) -> None:
        for name in ("minibatch_size", "epoch_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), NATURAL)

    @property
    def unit(self) -> str:
        return "samples" if self.epoch_size else "epochs"

    def starting_at(self, readings: Mapping[str, Any]) -> "ParameterSchedule":
        """This schedule begun now, as by `reset_learning_rate`. Give it `jr.read(tx, state)`."""
        return replace(self, start=int(readings[self.unit]))

    def curve(self, name: str, allowed: Range = NON_NEGATIVE) -> Any:
        """The values as a number or one of our schedules, checked under `name`."""
        if not is_list(self.values):
            source_of(name, self.values, allowed)
            return self.values
        pieces = [piece if is_list(piece) else (1, piece) for piece in self.values]
        if not pieces or any(len(piece) != 2 for piece in pieces):
            raise ValueError(f"{name} must list values or (count, value) pairs: {self.values!r}.")
        counts = [whole_number(f"a count in {name}", count, NATURAL) for count, _ in pieces][:-1]
        if 0 in counts:
            raise ValueError(f"Only the last count in {name} may be 0, but it is {self.values!r}.")
        ends = [end * (self.epoch_size or 1) for end in itertools.accumulate(counts)]
        values = [source_of(name, value, allowed) for _, value in pieces]
        return schedule(piecewise(values, ends, unit=self.unit), start=self.start)

    def decay(self, name: str) -> Any:
        if self.is_time_constant:
            return time_constant(self.curve(name))
        curve = self.curve(name, DECAY)
        return scaled_decay(curve, per=self.minibatch_size) if self.minibatch_size else curve


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def learning_parameter_schedule(
    schedule: Any, minibatch_size: int | None = None, epoch_size: int | None = None
) -> ParameterSchedule:
    """A number, or a list of values or `(count, value)` pairs.

    A count is in `epoch_size` samples or, without that, in sweeps (`epoch_end=True`).
    """
    return ParameterSchedule(schedule, minibatch_size, epoch_size)


def learning_parameter_schedule_per_sample(
    schedule: Any, epoch_size: int | None = None
) -> ParameterSchedule:
    """Rates that are stated for one sample."""
    return ParameterSchedule(schedule, 1, epoch_size)


def momentum_schedule(
    momentum: Any, epoch_size: int | None = None, minibatch_size: int | None = None
) -> ParameterSchedule:
    """Momentum, raised to `n / minibatch_size` on a step of `n` samples if that is given."""
    return ParameterSchedule(momentum, minibatch_size, epoch_size)


def momentum_schedule_per_sample(momentum: Any, epoch_size: int | None = None) -> ParameterSchedule:
    """Momentum that is stated for one sample."""
    return ParameterSchedule(momentum, 1, epoch_size)


def momentum_as_time_constant_schedule(
    momentum: Any, epoch_size: int | None = None
) -> ParameterSchedule:
    """Momentum as the number of samples over which a gradient fades by a factor of e."""
    return ParameterSchedule(momentum, 1, epoch_size, is_time_constant=True)
