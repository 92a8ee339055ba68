"""The `h` that a rule's maths is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rules.core import draws, norms
from jaxopt_rules.core.layout import Layout
from jaxopt_rules.core.numerics import safe_sqrt
from jaxopt_rules.core.rows import Present
from jaxopt_rules.core.sharding import Axes
from jaxopt_rules.hyper.fence import afresh


class Scalars:
    """A stage's hyper-parameters and flags, and what `prepare` made of them."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        known = [key for key in vars(self) if not key.startswith("_")]
        raise AttributeError(f"h has no {name!r}; it has {known}.")


@dataclass(frozen=True)
class Site:
    """What a kernel must know of its leaf. Leaves with equal sites and shapes share one trace."""

    dtype: np.dtype
    axes: Axes
    layout: Layout
    masks: tuple[tuple[str, bool], ...]
    is_stack: bool


class Context(Scalars):
    """`h` at one leaf. Its reductions cover the whole leaf, however it is split, and no padding."""

    def __init__(
        self,
        values: Mapping[str, Any],
        site: Site,
        like: jax.Array,
        rows: Present | None,
        stream: Any,
    ) -> None:
        super().__init__(values)
        self._site, self._like, self._rows, self._stream = site, like, rows, stream
        self._copies = 0

    def _real(self, array: jax.Array) -> jax.Array:
        return array if self._rows is None else self._rows.without_padding(array)

    def mean(self, array: jax.Array) -> jax.Array:
        entries = float(array.size) if self._rows is None else self._rows.entries(array)
        mean = jnp.sum(self._real(array)) / jnp.maximum(entries, 1)
        return lax.pmean(mean, self._site.axes) if self._site.axes else mean

    def rms(self, array: jax.Array) -> jax.Array:
        """Cheaper than `norm`, for values whose squares cannot overflow."""
        return safe_sqrt(self.mean(jnp.square(array)))

    def norm(self, array: jax.Array) -> jax.Array:
        return self._norm(array).value

    def clip_norm(self, array: jax.Array, max_norm: jax.Array) -> jax.Array:
        return self._norm(array).clip(max_norm)(array)

    def _norm(self, array: jax.Array) -> norms.Norm:
        return norms.norm([norms.Part([self._real(array)], self._site.axes)], self._site.dtype)

    def normal(self) -> jax.Array:
        """Unit noise shaped like the leaf, for a stage that was given a `key`."""
        if self._stream is None:
            raise ValueError("h.normal() needs a key: give the stage key=.")
        stream, salt = self._stream
        stream = draws.fold(stream, *salt, *map(lax.axis_index, self._site.axes))
        return draws.normal(stream, draws.positions(self._like.shape, self._rows), self._site.dtype)

    def afresh(self, *operands: jax.Array) -> tuple[jax.Array, ...]:
        """The same values. What is computed from them is recomputed, not shared with the rest.

        Sharing an array, above all with a sum, makes XLA:CPU store it at full size.
        """
        self._copies += 1
        return afresh(*operands, copy=self._copies)
