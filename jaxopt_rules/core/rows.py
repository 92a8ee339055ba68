"""Row-sparse gradients and updates."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jaxopt_rules.core.sharding import on_auto_axes

_INT32 = np.iinfo(np.int32)


@jax.tree_util.register_pytree_with_keys_class
class Rows:
    """A gradient or an update that is zero outside some rows of its table.

    `rows[i]` belongs to row `indices[i]`, and `indices` may have any shape. Duplicates add up. An
    index outside the table, a negative one too, is padding: its row is ignored whatever it holds.

    Examples:
        >>> (jnp.zeros(3) + jr.Rows([2, 2, -1], [1.0, 2.0, 9.0])).tolist()
        [0.0, 0.0, 3.0]
    """

    # Makes a NumPy table leave `table + rows` to us.
    __array_ufunc__ = None

    def __init__(self, indices: Any, rows: Any) -> None:
        indices = indices if isinstance(indices, jax.Array) else np.asarray(indices)
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"indices must be integers, not {indices.dtype}.")
        if indices.dtype.itemsize > 4:
            # A plain cast would wrap a huge index onto a real row.
            indices = indices.astype(np.int64).clip(-1, _INT32.max)
        self.indices, self.rows = jnp.asarray(indices).astype(jnp.int32), jnp.asarray(rows)
        if self.rows.shape[: self.indices.ndim] != self.indices.shape:
            raise ValueError(
                f"rows must start with the shape of indices, {self.indices.shape}, "
                f"but has shape {self.rows.shape}."
            )

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return ((GetAttrKey("indices"), self.indices), (GetAttrKey("rows"), self.rows)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Rows":
        sparse = object.__new__(cls)
        sparse.indices, sparse.rows = children
        return sparse

    def __repr__(self) -> str:
        return f"Rows({self.indices!r}, {self.rows!r})"

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.rows.shape[self.indices.ndim :]

    def fits(self, shape: tuple[int, ...]) -> bool:
        return bool(shape) and shape[1:] == self.row_shape

    def flattened(self, length: int) -> tuple[jax.Array, jax.Array]:
        """One axis of indices, with all padding at `length`: JAX would wrap a negative index."""
        if self.indices.dtype != jnp.int32:
            raise TypeError("Arithmetic mapped over a tree has reached the indices of its Rows.")
        indices = self.indices.ravel()
        rows = self.rows.reshape(indices.size, *self.row_shape)
        return jnp.where((indices >= 0) & (indices < length), indices, length), rows

    def __radd__(self, table: Any) -> jax.Array:
        table = jnp.asarray(table)
        if not self.fits(table.shape):
            raise ValueError(f"Rows of shape {self.row_shape} do not fit a table of {table.shape}.")
        return on_auto_axes(_add_rows, table, table, self)


def _add_rows(table: jax.Array, sparse: Rows) -> jax.Array:
    indices, rows = sparse.flattened(len(table))
    return table.at[indices].add(rows.astype(table.dtype), mode="drop")


class Present(NamedTuple):
    """The distinct rows that a step touches, padded with indices past the table's end."""

    indices: jax.Array
    is_real: jax.Array

    def take(self, table: jax.Array) -> jax.Array:
        if not len(table):
            return jnp.zeros((len(self.indices), *table.shape[1:]), table.dtype)
        return table.at[self.indices].get(mode="clip")

    def put(self, table: jax.Array, rows: jax.Array) -> jax.Array:
        return table.at[self.indices].set(rows, mode="drop")

    def without_padding(self, rows: jax.Array) -> jax.Array:
        return jnp.where(self.is_real.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)

    def entries(self, rows: jax.Array) -> jax.Array:
        return self.is_real.sum().astype(rows.dtype) * math.prod(rows.shape[1:])


@jax.jit(static_argnums=(1, 2))
def merged(sparse: Rows, length: int, dtype: Any) -> tuple[Present, jax.Array]:
    """Each present row once, with its duplicates summed."""
    indices, rows = sparse.flattened(length)
    if not indices.size:
        return Present(indices, indices < length), rows.astype(dtype)
    # A third of the time of jnp.unique. Repeats stay where the sort put them, as padding.
    ordered = jnp.sort(indices, stable=False)
    is_real = (ordered < length) & (ordered != jnp.pad(ordered[:-1], (1, 0), constant_values=-1))
    place = jnp.where(indices < length, jnp.searchsorted(ordered, indices), indices.size)
    present = Present(jnp.where(is_real, ordered, length), is_real)
    return present, jax.ops.segment_sum(rows.astype(dtype), place, indices.size)
