"""Moments in 16 or 8 bits, rounded stochastically so that a slow decay still decays.

Both widths keep the top bits of a float32. Sixteen bits are a bfloat16. Eight keep three bits of
mantissa and count the exponent from a base that each row sets by its largest entry: a moment then
spans 2**15 and a square, which needs no sign, 2**31.

Two slots share one word, which lets XLA write both in one pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rules.core.numerics import bound

WIDTHS = {"bfloat16": 16, "int8": 8}

_MAGNITUDE = 0x7FFFFFFF
_MANTISSA_BITS = 23
_DROPPED_BITS = 20
_LARGEST_BYTE_SIZE = 0x7F700000
# Entries for each base, at which bases cost an eighth of a byte for each parameter.
_SHORTEST_ROW = 16


@jax.custom_jvp
def _refuse_derivatives(value: jax.Array) -> jax.Array:
    return value


@_refuse_derivatives.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "Rounded bits have no derivative: drop state_dtype to differentiate through them."
    )


def _bits(value: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(_refuse_derivatives(value).astype(jnp.float32), jnp.int32)


def _to_half(value: jax.Array, dither: jax.Array) -> jax.Array:
    bits = _bits(bound(value, float(jnp.finfo(jnp.bfloat16).max)))
    return lax.shift_right_logical(bits + dither, np.int32(16))


def _byte_size(bits: jax.Array) -> jax.Array:
    return jnp.minimum(bits & _MAGNITUDE, _LARGEST_BYTE_SIZE)


def _to_byte(bits: jax.Array, dither: jax.Array, base: jax.Array, signed: bool) -> jax.Array:
    size = (_byte_size(bits) + (dither << 4) - (base << _MANTISSA_BITS)) >> _DROPPED_BITS
    # A square stops short of zero, or a live moment would be divided by nothing.
    return jnp.maximum(size, 0) | ((bits >> 24) & 0x80) if signed else jnp.maximum(size, 1)


def _from_byte(code: jax.Array, base: jax.Array, signed: bool) -> jax.Array:
    size = code & 0x7F if signed else code
    bits = (size << _DROPPED_BITS) + (base << _MANTISSA_BITS)
    return jnp.where(size == 0, 0, bits) | ((code & 0x80) << 24) if signed else bits


def base_shape(shape: tuple[int, ...], by_rows: bool) -> tuple[int, ...]:
    """Trailing axes share a base. A table that is updated by rows shares none between rows."""
    kept = len(shape)
    while kept > int(by_rows) and math.prod(shape[kept:]) < _SHORTEST_ROW:
        kept -= 1
    return shape[:kept] + (1,) * (len(shape) - kept)


@dataclass(frozen=True)
class Word:
    """One or two slots, `width` bits each, in one unsigned integer."""

    names: tuple[str, ...]
    signed: tuple[bool, ...]
    width: int

    @property
    def name(self) -> str:
        return "+".join(self.names)

    @property
    def base_name(self) -> str | None:
        return f"{self.name}_base" if self.width == 8 else None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"uint{self.width * len(self.names)}")

    def _joined(self, fields: Sequence[jax.Array]) -> jax.Array:
        word = fields[0] if len(fields) == 1 else fields[0] | (fields[1] << self.width)
        return word.astype(self.dtype)

    def _field(self, word: jax.Array, index: int) -> jax.Array:
        return (word.astype(jnp.int32) >> (index * self.width)) & (2**self.width - 1)

    def decode(self, word: jax.Array, bases: jax.Array | None) -> list[jax.Array]:
        patterns = []
        for index, signed in enumerate(self.signed):
            code = self._field(word, index)
            if bases is None:
                patterns.append(code << 16)
            else:
                patterns.append(_from_byte(code, self._field(bases, index), signed))
        return [lax.bitcast_convert_type(bits, jnp.float32) for bits in patterns]

    def encode(
        self, values: Sequence[jax.Array], noise: jax.Array, bases_like: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """`noise` holds 32 random bits for each entry. No finite value rounds up to infinity."""
        dithers = [
            (noise.astype(jnp.int32) >> (16 * index)) & 0xFFFF for index in range(len(values))
        ]
        if bases_like is None:
            return self._joined(list(map(_to_half, values, dithers))), None
        patterns = list(map(_bits, values))
        bases = self._bases(list(map(_byte_size, patterns)), bases_like.shape)
        codes = map(_to_byte, patterns, dithers, bases, self.signed)
        return self._joined(list(codes)), self._joined(bases)

    def _bases(self, sizes: list[jax.Array], shape: tuple[int, ...]) -> list[jax.Array]:
        axes = tuple(axis for axis, length in enumerate(shape) if length != sizes[0].shape[axis])
        # A reduction of two operands is the only kind that XLA:CPU fuses with its inputs.
        peaks = lax.reduce(
            (sizes[0], sizes[-1]),
            (np.int32(0), np.int32(0)),
            lambda left, right: (lax.max(left[0], right[0]), lax.max(left[1], right[1])),
            axes,
        )
        rounded_up = (peak.reshape(shape) + (2**_DROPPED_BITS - 1) for peak in peaks)
        return [
            jnp.maximum((peak >> _MANTISSA_BITS) - (15 if signed else 31), 0)
            for peak, signed in zip(rounded_up, self.signed, strict=False)
        ]
