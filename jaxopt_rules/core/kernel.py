"""Runs one stage on one array: widen, load, remember, store, step."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_rules.core import draws, norms
from jaxopt_rules.core.context import Context, Site
from jaxopt_rules.core.numerics import bound, cast
from jaxopt_rules.core.rows import Present
from jaxopt_rules.core.stage import Kernel
from jaxopt_rules.core.storage import Storage, check_shape


@jax.tree_util.register_static
class NoWeights:
    """Stands for the weights when `update` was not given them, and objects to being used."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError("This chain reads the weights: call update(grads, state, params).")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __neg__ = __abs__ = __jax_array__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse
    shape = size = ndim = property(_refuse)


NO_WEIGHTS = NoWeights()


class Pending(NamedTuple):
    """Scalar factors that an array still awaits. Held back, they let stages share one norm."""

    factor: jax.Array | None = None
    clip: norms.Clip | None = None

    def applied_to(self, array: jax.Array, dtype: Any) -> jax.Array:
        array = array if array.dtype == dtype else array.astype(dtype)
        if self.factor is not None:
            array = array * cast(self.factor, dtype)
        return array if self.clip is None else self.clip(array)


class Operands(NamedTuple):
    """What differs from leaf to leaf. `salt` is the hash of the leaf's path."""

    value: jax.Array
    weight: Any
    memory: dict[str, jax.Array]
    salt: Any


class Setting(NamedTuple):
    """What the members of a stack share."""

    scalars: Mapping[str, Any]
    pending: Pending
    is_open: jax.Array | None
    rows: Present | None
    noise: draws.Stream | None
    dither: jax.Array | None
    stamps: tuple[jax.Array, jax.Array] | None


Result = tuple[jax.Array, dict[str, jax.Array]]


@jax.jit(static_argnums=(0, 1))
def run(kernel: Kernel, site: Site, setting: Setting, operands: Operands) -> Result:
    """The leaf's next value and memory."""
    if kernel.costly and setting.is_open is not None:
        return lax.cond(
            setting.is_open,
            lambda: run(kernel, site, setting._replace(is_open=None), operands),
            lambda: (jnp.zeros_like(operands.value, site.dtype), operands.memory),
        )
    on_leaf = partial(_on_array if setting.rows is None else _on_rows, kernel, site, setting)
    return (jax.vmap(on_leaf) if site.is_stack else on_leaf)(operands)


def _on_rows(kernel: Kernel, site: Site, setting: Setting, operands: Operands) -> Result:
    rows, tables = setting.rows, operands.memory
    assert rows is not None
    present = operands._replace(memory=jax.tree.map(rows.take, tables))
    value, memory = _on_array(kernel, site, setting, present)
    return rows.without_padding(value), jax.tree.map(rows.put, tables, memory)


def _on_array(kernel: Kernel, site: Site, setting: Setting, operands: Operands) -> Result:
    value, weight = setting.pending.applied_to(operands.value, site.dtype), operands.weight
    scalars = jax.tree.map(lambda scalar: cast(scalar, site.dtype), setting.scalars)
    stream = setting.noise and (setting.noise, operands.salt)
    h = Context({**dict(kernel.flags + site.masks), **scalars}, site, value, setting.rows, stream)

    storage = Storage(site.layout, operands.memory, site.dtype, setting.is_open)
    if storage.has_squares:
        # Were the square alone to saturate, its ratio to the gradient would be a wild step.
        value = bound(value, 2.0 ** (jnp.finfo(site.dtype).maxexp // 2 - 1))
    if setting.stamps is not None:
        storage.catch_up(*setting.stamps)
    for remember in kernel.remember:
        storage.write(remember(value, weight, dict(storage.values), h))
    storage.finish(lambda: draws.dither(setting.dither, draws.positions(value.shape, setting.rows)))

    assert kernel.step is not None
    result = kernel.step(value, weight, storage.values, h)
    check_shape("step", result, value)
    return cast(result, site.dtype), storage.stored
