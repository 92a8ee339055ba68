"""One leaf's memory while its stage runs: load, then gate, saturate and round on the way back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core.layout import STAMP, Layout
from jaxopt_rules.core.numerics import cast, choose, saturate
from jaxopt_rules.hyper import counter

# A stamp is the sum of -log(decay) over all steps so far, in fixed point, so that a row catches
# up exactly under any schedule of decays and after any length of run.
_STAMPS_PER_NAT = 2.0**40
_LOG_OF_NOTHING = -800.0


def advance_stamp(stamp: jax.Array, log_decay: jax.Array) -> jax.Array:
    return counter.add(
        stamp, counter.of(-jnp.maximum(log_decay, _LOG_OF_NOTHING) * _STAMPS_PER_NAT)
    )


class Storage:
    """`values` is the memory as the maths sees it, and `stored` as the state holds it.

    What is written is read back from the stored array. Any other reader of the old memory would
    make XLA copy it rather than update it in place.
    """

    def __init__(self, layout: Layout, stored: Mapping[str, Any], dtype: Any, is_open: Any) -> None:
        self._layout, self._old, self._dtype, self._is_open = layout, stored, dtype, is_open
        self.stored = dict(stored)
        self.values = {name: cast(stored[name], dtype) for name in layout.plain if name in stored}
        for word in layout.words:
            self._load(word)
        self._kinds = {name: slot.kind for name, slot in layout.slots if name in self.values}
        self._unwritten = set(self.values)

    @property
    def has_squares(self) -> bool:
        return not {"square", "total"}.isdisjoint(self._kinds.values())

    def _load(self, word: Any) -> None:
        decoded = word.decode(self.stored[word.name], self.stored.get(word.base_name))
        self.values |= {
            name: cast(v, self._dtype) for name, v in zip(word.names, decoded, strict=True)
        }

    def _store(self, name: str, array: jax.Array) -> None:
        self.stored[name] = choose(
            self._is_open, cast(array, self._old[name].dtype), self._old[name]
        )

    def catch_up(self, before: jax.Array, after: jax.Array) -> None:
        """Fade each row by the steps that it missed, up to the stamp `before` this one."""
        if STAMP not in self.stored:
            return
        missed = counter.to_float(counter.subtract(before, self.stored[STAMP]), self._dtype)
        fade = jnp.exp(-jnp.abs(missed) / _STAMPS_PER_NAT)
        for name, value in self.values.items():
            self.values[name] = value * fade.reshape(-1, *[1] * (value.ndim - 1))
        self._store(STAMP, jnp.broadcast_to(after, self.stored[STAMP].shape))

    def write(self, fresh: Mapping[str, Any]) -> None:
        """Take what `remember` gave. An entry that is no slot is only carried."""
        for name, value in fresh.items():
            if name in self._kinds:
                check_shape(f"remember's {name!r}", value, self.values[name])
                value = cast(value, self._dtype)
                if name in self._layout.plain:
                    self._store(name, self._kept_finite(name, value))
                    value = cast(self.stored[name], self._dtype)
            self.values[name] = value
            self._unwritten.discard(name)

    def _kept_finite(self, name: str, value: jax.Array) -> jax.Array:
        """Saturates no more than it must, since every operation adds to the time to compile."""
        kind = self._kinds[name]
        if kind == "moment" and "square" in self._kinds.values():
            return value  # A fading sum of gradients that were bounded for the square's sake.
        return saturate(value, signed=kind not in ("square", "total"))

    def finish(self, dither: Any) -> None:
        """Round the compact slots, with the random bits that `dither()` gives."""
        if self._unwritten:
            raise ValueError(f"remember gave no value for the slots {sorted(self._unwritten)}.")
        for word in self._layout.words:
            values = [self.values[name] for name in word.names]
            code, base = word.encode(values, dither(), self.stored.get(word.base_name or ""))
            self._store(word.name, code)
            if word.base_name and base is not None:
                # Eight bits are too coarse to step by, so the step keeps the unrounded values.
                self._store(word.base_name, base)
            else:
                self._load(word)


def check_shape(what: str, result: Any, like: jax.Array) -> None:
    if getattr(result, "shape", None) != like.shape:
        raise ValueError(f"{what} must give an array of shape {like.shape}, not {result!r}.")
