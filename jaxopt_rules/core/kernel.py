"""Runs one stage on one array: widen, remember, store, step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_rules.core import draws, norms
from jaxopt_rules.core.numerics import bound, choose, saturate
from jaxopt_rules.core.sharding import Axes
from jaxopt_rules.core.stage import Kernel


class Scalars:
    """The `h` of a rule: its hyper-parameters and flags, and what `prepare` made of them."""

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


class Context(Scalars):
    """The `h` of a rule at one leaf. Its reductions cover the whole leaf, however it is split."""

    def __init__(self, values: Mapping[str, Any], site: Site, shape: Any, stream: Any) -> None:
        super().__init__(values)
        self._site, self._shape, self._stream = site, shape, stream

    def mean(self, array: jax.Array) -> jax.Array:
        mean = jnp.sum(array) / float(max(array.size, 1))
        return lax.pmean(mean, self._site.axes) if self._site.axes else mean

    def norm(self, array: jax.Array) -> jax.Array:
        return self._norm(array).value

    def clip_norm(self, array: jax.Array, max_norm: jax.Array) -> jax.Array:
        return self._norm(array).clip(max_norm)(array)

    def _norm(self, array: jax.Array) -> norms.Norm:
        return norms.norm([norms.Part([array], self._site.axes)], self._site.dtype)

    def normal(self) -> jax.Array:
        """Unit noise shaped like the leaf, for a stage that was given a `key`."""
        if self._stream is None:
            raise ValueError("h.normal() needs a key: give the stage key=.")
        stream = draws.fold(*self._stream, *map(lax.axis_index, self._site.axes))
        return draws.normal(stream, draws.positions(self._shape), self._site.dtype)


@jax.tree_util.register_static
class NoWeights:
    """Stands for the weights when `update` was not given them, and objects to being used."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError("This chain reads the weights: call update(grads, state, params).")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __neg__ = __abs__ = __jax_array__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


NO_WEIGHTS = NoWeights()


class Pending(NamedTuple):
    """Scalar factors that an array still awaits. Held back, they let stages share one norm."""

    factor: jax.Array | None = None
    clip: norms.Clip | None = None

    def applied_to(self, array: jax.Array, dtype: Any) -> jax.Array:
        array = array if array.dtype == dtype else array.astype(dtype)
        if self.factor is not None:
            array = array * self.factor.astype(dtype)
        return array if self.clip is None else self.clip(array)


class Operands(NamedTuple):
    value: jax.Array
    pending: Pending
    weight: Any
    memory: dict[str, jax.Array]
    is_open: jax.Array | None
    stream: Any


@jax.jit(static_argnums=(0, 1))
def run(
    kernel: Kernel, site: Site, scalars: Mapping[str, Any], operands: Operands
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The leaf's next value and memory.

    `step` reads the memory as stored, after the gate. Any other reader of the old memory would
    make XLA copy it rather than update it in place.
    """
    value, pending, weight, memory, is_open, stream = operands
    value = pending.applied_to(value, site.dtype)
    scalars = jax.tree.map(lambda scalar: _as(scalar, site.dtype), scalars)
    h = Context({**dict(kernel.flags), **scalars}, site, value.shape, stream)
    kinds = {name: slot.kind for name, slot in kernel.slots}
    if not {"square", "total"}.isdisjoint(kinds.values()):
        # Were the square alone to saturate, its ratio to the gradient would be a wild step.
        value = bound(value, 2.0 ** (jnp.finfo(site.dtype).maxexp // 2 - 1))
    seen, stored = dict(memory), {}
    for remember in kernel.remember:
        fresh = remember(value, weight, seen, h)
        for name in (name for name in memory if name in fresh):
            _check_shape(f"remember's {name!r}", fresh[name], memory[name])
            new = _kept_finite(_as(fresh[name], site.dtype), kinds[name], kinds.values())
            stored[name] = choose(is_open, new.astype(memory[name].dtype), memory[name])
        seen = {**seen, **fresh, **stored}
    for name in memory.keys() - stored:
        raise ValueError(f"remember gave no value for the slot {name!r}.")
    assert kernel.step is not None
    result = kernel.step(value, weight, seen, h)
    _check_shape("step", result, value)
    return _as(result, site.dtype), stored


def _as(array: jax.Array, dtype: Any) -> jax.Array:
    is_other_float = array.dtype != dtype and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(dtype) if is_other_float else array


def _kept_finite(array: jax.Array, kind: str, kinds: Collection[str]) -> jax.Array:
    """Saturates no more than it must, since every operation adds to the time to compile."""
    if kind == "moment" and "square" in kinds:
        return array  # A fading sum of gradients that were bounded for the square's sake.
    return saturate(array, signed=kind not in ("square", "total"))


def _check_shape(what: str, result: Any, like: jax.Array) -> None:
    if getattr(result, "shape", None) != like.shape:
        raise ValueError(f"{what} must give an array of shape {like.shape}, not {result!r}.")
