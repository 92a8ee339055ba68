"""Which arrays hold a stage's slots."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxopt_rules.core import compact
from jaxopt_rules.core.stage import Kernel, Options, Slot

STAMP = "stamp"


@dataclass(frozen=True)
class Layout:
    """`catch_up` names the decay by which absent rows fade, if the chain may have absent rows."""

    slots: tuple[tuple[str, Slot], ...]
    state_dtype: str | None = None
    catch_up: str | None = None

    @classmethod
    def of(cls, kernel: Kernel, options: Options) -> "Layout":
        return cls(kernel.slots, options.state_dtype, kernel.catch_up if options.lazy else None)

    @cached_property
    def words(self) -> list[compact.Word]:
        if self.state_dtype not in compact.WIDTHS:
            return []
        moments = [
            (name, slot.kind == "moment")
            for name, slot in self.slots
            if slot.kind in ("moment", "square") and slot.shape is None
        ]
        pairs = (
            zip(*moments[start : start + 2], strict=True) for start in range(0, len(moments), 2)
        )
        return [
            compact.Word(names, signs, compact.WIDTHS[self.state_dtype]) for names, signs in pairs
        ]

    @cached_property
    def plain(self) -> dict[str, Slot]:
        compacted = {name for word in self.words for name in word.names}
        return {name: slot for name, slot in self.slots if name not in compacted}

    @cached_property
    def names(self) -> list[str]:
        words = [name for word in self.words for name in (word.name, word.base_name) if name]
        return [*self.plain, *words, *([STAMP] if self.catch_up else [])]

    def arrays(self, shape: tuple[int, ...], dtype: Any, is_lazy: bool) -> dict[str, Any]:
        """The shape and dtype of each array that one leaf needs."""
        arrays = {}
        for name, slot in self.plain.items():
            own = slot.shape(shape) if slot.shape else shape
            if own is not None:
                arrays[name] = tuple(own), dtype
        for word in self.words:
            arrays[word.name] = shape, word.dtype
            if word.base_name:
                arrays[word.base_name] = compact.base_shape(shape, is_lazy), word.dtype
        if self.catch_up and is_lazy and shape:
            arrays[STAMP] = (shape[0], 2), np.dtype(np.uint32)
        return arrays

    def first_values(self, fills: Mapping[str, Any]) -> dict[str, Any]:
        """What each array is filled with when its slots are filled with `fills`."""
        first = {name: fills[name] for name in self.plain} | {STAMP: 0}
        for word in self.words:
            values = [jnp.asarray(fills[name], jnp.float32) for name in word.names]
            nearest = jnp.uint32(0x80008000)
            first[word.name], base = word.encode(
                values, nearest, values[0] if word.base_name else None
            )
            if word.base_name:
                first[word.base_name] = base
        return {name: first[name] for name in self.names}
