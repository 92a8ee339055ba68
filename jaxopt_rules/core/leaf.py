"""One array on its way through a chain: a whole leaf, some of its rows, or a stack of leaves."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_rules.core import master, packing, rows
from jaxopt_rules.core.kernel import NO_WEIGHTS, Pending
from jaxopt_rules.core.memory import Memory
from jaxopt_rules.core.numerics import both, cast, choose, wide
from jaxopt_rules.core.plan import Unit
from jaxopt_rules.core.rows import Present, Rows
from jaxopt_rules.core.trees import Path, quoted
from jaxopt_rules.hyper.fence import computed_once


@dataclass(eq=False)
class Leaf:
    """`value` is the gradient until the rule has run, then the step; `None` if there is none.

    `held` is the weight as the host holds it, and `weight` what the stages see of it: wide and
    exact, and just the `rows` if there are any. `is_open` is a gate on this leaf alone.
    """

    unit: Unit
    value: Any
    held: Any
    rows: Present | None = None
    members: list[Path] | None = None
    weight: Any = NO_WEIGHTS
    pending: Pending = field(default_factory=Pending)
    multiplier: jax.Array | None = None
    rate: jax.Array | None = None
    is_open: Any = None

    def settle(self) -> jax.Array:
        """The value itself, wide and with no factor left to apply."""
        self.value = self.pending.applied_to(self.value, wide(self.unit.dtype))
        self.pending = Pending()
        return self.value

    def _present(self, array: jax.Array) -> jax.Array:
        return array if self.rows is None else self.rows.take(array)

    def see_weight(self, memory: Memory) -> None:
        if self.held is NO_WEIGHTS:
            return
        self.weight = self._present(self.held)
        if self.unit.path in memory.masters:
            exact = self._present(memory.masters[self.unit.path])
            self.weight = master.exact_weight(self.weight, exact)
        self.weight = cast(self.weight, wide(self.unit.dtype))

    def densified(self, memory: Memory) -> "Leaf":
        if self.rows is None:
            return self
        value = _dense(Rows(self.rows.indices, self.settle()), self.unit)
        dense = replace(self, value=value, rows=None)
        dense.see_weight(memory)
        return dense

    def results(self, is_open: Any, memory: Memory, dtype: Any) -> dict[Path, Any]:
        """The value, gated and rounded to `dtype`, for each weight that this leaf stands for."""
        is_open, path, masters = both(is_open, self.is_open), self.unit.path, memory.masters
        if path in masters:
            result, exact = master.take_step(
                self._present(self.held), self._present(masters[path]), self.settle(), is_open
            )
            masters[path] = exact if self.rows is None else self.rows.put(masters[path], exact)
        else:
            result = cast(choose(is_open, self.settle(), -0.0), dtype)
        if self.members is not None:
            return dict(zip(self.members, jnp.unstack(computed_once(result)), strict=True))
        return {path: result if self.rows is None else Rows(self.rows.indices, result)}


def groups(leaves: Iterable[Leaf], key: Callable[[Leaf], Any]) -> list[list[Leaf]]:
    """Leaves that share a key, so that scalar work is done once for each group."""
    grouped = defaultdict(list)
    for leaf in leaves:
        grouped[key(leaf)].append(leaf)
    return list(grouped.values())


def _dense(sparse: Rows, unit: Unit) -> jax.Array:
    return jnp.zeros(unit.shape, wide(unit.dtype)) + sparse


def leaf_of(unit: Unit, gradient: Any, held: Any) -> Leaf:
    if gradient is None or gradient.dtype == jax.dtypes.float0:
        return Leaf(unit, None, held)
    if jnp.issubdtype(gradient.dtype, jnp.complexfloating):
        raise TypeError(f"The gradient at {quoted(unit.path)} is complex, but its weight is real.")
    if not isinstance(gradient, Rows):
        return Leaf(unit, gradient, held)
    if not unit.is_lazy:
        return Leaf(unit, _dense(gradient, unit), held)
    present, summed = rows.merged(gradient, unit.shape[0], wide(unit.dtype))
    return Leaf(unit, summed, held, rows=present)


def with_stacks(leaves: list[Leaf], memory: Memory) -> list[Leaf]:
    """Join the members of each stack, unless this step treats them differently."""
    by_path = {leaf.unit.path: leaf for leaf in leaves}
    for stack in memory.stacks:
        members = [by_path.get(path) for path in stack.members]
        dense = [leaf for leaf in members if leaf and leaf.value is not None and leaf.rows is None]
        kinds = {(packing.likeness(leaf.unit), jax.typeof(leaf.value)) for leaf in dense}
        whole = len(dense) == len(members) and len(kinds) == 1
        memory.open(stack, whole)
        if whole:
            for path in stack.members:
                del by_path[path]
            has_weights = dense[0].held is not NO_WEIGHTS
            by_path[stack.path] = Leaf(
                replace(dense[0].unit, path=stack.path),
                jnp.stack([leaf.value for leaf in dense]),
                jnp.stack([leaf.held for leaf in dense]) if has_weights else NO_WEIGHTS,
                members=stack.members,
            )
    return list(by_path.values())
